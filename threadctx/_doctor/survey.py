"""Collects the state of the driver, the GPUs, the threads and the libraries."""

from __future__ import annotations

import os
import threading
from dataclasses import asdict
from typing import Any

from threadctx import _errors as errors
from threadctx._doctor import visibility
from threadctx._driver import cuda_api
from threadctx._driver.devices import Device, devices
from threadctx._gpus import child_flags, children, health, holders, ledger
from threadctx._patching.listing import listing
from threadctx._scope import entries, installed_adapters, registry

_LABELS = {"pycuda.driver": "pycuda", "numba.cuda": "numba"}


def report() -> dict[str, Any]:
    """What `threadctx doctor --json` says of the driver and of this process. Starts nothing.

    The keys are `driver_version`, `simulator`, `cuda_visible_devices`, `devices`,
    `cuda_initialized`, `forked_too_late`, `fork_safe`, `threads`, `failing_gpus`, `claims_folder`,
    `claims`, `libraries`, `changes` and `findings`. Only the command checks installed libraries.

    A GPU's `has_context` misses non-primary contexts that no thread is bound to. Each claim has
    `uuid`, `device` (None if the GPU is hidden here), `pid`, `in_other_container`, `user` and
    `command`.

    For example:

        print(report()["findings"])
    """
    findings: list[tuple[str, str]] = []
    version, simulated = None, False
    visible: list[Device] = []
    installed: list[Device] = []
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    effect = "not set: every GPU is visible" if setting is None else "not checked"
    try:
        version, simulated = cuda_api.describe_driver()
        visible = devices()
        if not visible and (bad_order := errors.bad_device_order()):
            findings.append(bad_order)
        elif setting is not None:
            installed = children.installed_gpus()
            effect, findings = visibility.explain(setting, installed, visible)
        if not visible and not findings:
            findings.append(
                ("The driver finds no GPU.", "Check nvidia-smi, and the container's GPU options.")
            )
    except errors.ThreadCtxError as error:
        findings.append(_problem_and_remedy(error))

    initialized, forked_late = cuda_api.initialized_here(), cuda_api.forked_late()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    result: dict[str, Any] = {
        "driver_version": version,
        "simulator": simulated,
        "cuda_visible_devices": {"value": setting, "effect": effect},
        "devices": [
            {**asdict(device), "has_context": initialized and _has_context(device)}
            for device in visible
        ],
        "cuda_initialized": initialized or forked_late,
        "forked_too_late": forked_late,
        "fork_safe": not (initialized or forked_late),
        "threads": [
            {"ident": ident, "name": names.get(ident), "device": device}
            for ident, device in entries.bound_threads().items()
        ],
        "failing_gpus": [
            {"device": gpu, "cause": cause} for gpu, cause in health.failing_gpus().items()
        ],
        "claims_folder": ledger.folder(),
        "claims": _claims(visible, installed, findings),
        "libraries": _devices_by_library(findings),
        "changes": listing(),
    }
    findings += _findings(result)
    result["findings"] = [{"problem": problem, "remedy": remedy} for problem, remedy in findings]
    return result


def _claims(
    visible: list[Device], installed: list[Device], findings: list[tuple[str, str]]
) -> list[dict[str, Any]]:
    """`device` is None for a GPU that is hidden from this process."""
    numbers = {gpu.uuid: None for gpu in installed} | {gpu.uuid: gpu.index for gpu in visible}
    try:
        with ledger.view() as claims:
            return [
                {"uuid": uuid, "device": device, **holder}
                for uuid, device in numbers.items()
                for holder in holders.on(claims, uuid)
            ]
    except errors.ThreadCtxError as error:
        findings.append(_problem_and_remedy(error))
        return []


def _devices_by_library(findings: list[tuple[str, str]]) -> dict[str, str]:
    """The answers are for the calling thread. A report is wanted most when something is broken."""
    answers: dict[str, str] = {}
    try:
        adapters = registry.by_module()
    except errors.ThreadCtxError as error:
        findings.append(_problem_and_remedy(error))
        return answers
    for module, adapter in adapters:
        try:
            answer = adapter.describe()
        except Exception as error:
            answer = f"unknown ({type(error).__name__}: {error})"
        if answer is not None:
            answers.setdefault(_LABELS.get(module, module), answer)
    findings += map(_problem_and_remedy, installed_adapters.problems.values())
    return answers


def _has_context(device: Device) -> bool:
    in_use = (cuda_api.get_device(), *entries.bound_threads().values())
    return device.index in in_use or cuda_api.primary_is_active(device.index)


def _problem_and_remedy(error: Exception | str) -> tuple[str, str]:
    problem, _, remedy = str(error).partition(". ")
    return f"{problem}.", remedy


def _findings(state: dict[str, Any]) -> list[tuple[str, str]]:
    found = [
        (f"cuda{gpu['device']} is set aside: {problem}", remedy)
        for gpu in state["failing_gpus"]
        for problem, remedy in [_problem_and_remedy(gpu["cause"])]
    ]
    if state["forked_too_late"]:
        found.append(_problem_and_remedy(errors.fork_error()))
    elif state["cuda_initialized"]:
        found.append(
            (
                "CUDA is initialised, so a child forked from here cannot use a GPU.",
                "Use GpuProcessPoolExecutor, the 'spawn' start method, or child_env().",
            )
        )
    bound = {thread["device"] for thread in state["threads"]}
    if bound and 0 not in bound and state["devices"] and state["devices"][0]["has_context"]:
        found.append(
            (
                "cuda0 has a context, but the bound threads are on other GPUs.",
                "If nothing should use it, a thread that was not bound has landed there: call "
                "inherit_in_threads() at start-up.",
            )
        )
    if child_flags.guard_is_inherited():
        found.append(
            (
                f"{child_flags.GUARD_VARIABLE} was inherited, so Theano would run on the CPU.",
                "Start this process with env=child_env(...), or call "
                "threadctx.integrations.theano.use().",
            )
        )
    return found


report.__module__ = "threadctx"
