"""Starts Theano's GPU back end after the fact, and raises where Theano would only log."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from threadctx._driver import cuda_api
from threadctx._errors import DeviceError, ThreadCtxError
from threadctx._gpus import child_flags, children
from threadctx._libraries.theano import cudnn, graphs, names
from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.graphs import parse_contexts
from threadctx._scope import registry
from threadctx._scope.scope import gpu_context


def use(device: object = None, *, contexts: Mapping[str, object] | str | None = None) -> None:
    """Make `device` Theano's default GPU, and give names to others. Initialises CUDA.

    With no arguments it starts what Theano's flags ask for, or else this thread's GPU, or else
    GPU 0. Any thread may call it, any number of times. Variables made earlier stay on the CPU.

    From then on, variables made in a scope go on the scope's GPU.
    Building, compiling and calling functions is safe from any thread, also after `use("cpu")`.

    For example:

        use("cuda0", contexts={"dev1": "cuda1"})
    """
    if isinstance(contexts, str):
        if "->" not in contexts:
            raise DeviceError(f"{contexts!r} names no contexts. Give {{'dev0': 'cuda0'}}.")
        contexts = parse_contexts(contexts)
    _prepare_import()
    # Outside the lock: another thread may be part-way through these imports, and need it.
    is_open = "theano" not in sys.modules and child_flags.leaves_gpu_open(os.environ)
    if is_open and device is not None and _spelling(device).startswith("cuda"):
        _with_default_device(_spelling(device), lambda: importlib.import_module("theano"))
    import theano

    wanted = _wanted(theano.config, device, contexts or {})
    if wanted.get(None) == "cpu":
        _check_not_taken(None, wanted.pop(None))
    if wanted:
        import theano.gpuarray
    registry.prepare()  # new contexts are then shared as they are made, with any gpuarray.sched
    if wanted:
        with compile_lock:
            _start(wanted)


def import_on(device: str, execute: Callable[[], None]) -> None:
    """For `threadctx run --device`. `execute()` runs the body of Theano's package."""
    _prepare_import()
    _with_default_device(device, execute)
    if not sys.modules["theano.gpuarray"].pygpu_activated:
        raise ThreadCtxError(
            f"Theano could not start {device}, and would have run on the CPU. Mend the cause that "
            "it has logged, or leave out --device."
        )


def _with_default_device(device: str, import_theano: Callable[[], object]) -> None:
    flags = child_flags.with_default_device(os.environ, device)
    undo = children.apply((("THEANO_FLAGS", flags),), os.environ)
    try:
        import_theano()
    finally:
        children.apply(undo, os.environ)


def _prepare_import() -> None:
    if child_flags.guard_is_inherited():
        os.environ.pop(child_flags.GUARD_VARIABLE, None)  # it says nothing of this process
    cudnn.find_for_theano()
    registry.prepare()  # Theano's flags may start a GPU as it is imported


def _wanted(config: Any, device: object, contexts: Mapping[str, object]) -> dict[str | None, str]:
    """Theano's spelling of the device for each name; None is the default context."""
    targets: dict[str | None, object] = {}
    flagged = config.device if config.device != "cpu" else config.init_gpu_device
    if device is not None or flagged:
        targets[None] = flagged if device is None else device
    targets.update(parse_contexts(config.contexts).items())
    targets.update(contexts.items())
    if not targets:
        named = list(graphs.contexts().items())
        started = {name: names.spelling_of(context) for name, context in named}
        targets = {**started} or {None: cuda_api.get_device() or 0}
    return {name: _spelling(target) for name, target in targets.items()}


def _spelling(target: object) -> str:
    if isinstance(target, str) and re.fullmatch(r"opencl\d+:\d+", target.strip().lower()):
        return target.strip().lower()
    index = gpu_context(target).device
    return "cpu" if index is None else f"cuda{index}"


def _check_not_taken(name: str | None, device: str) -> None:
    context = graphs.contexts().get(name)
    if context is not None and names.spelling_of(context) != device:
        role = "Theano's default device" if name is None else f"Theano's context {name!r}"
        raise DeviceError(
            f"{role} is already {names.spelling_of(context)}, and cannot become {device}. Enter "
            "a scope on that GPU, give it a name with use(contexts={...}), or use a new process."
        )


def _start(wanted: dict[str | None, str]) -> None:
    gpuarray = sys.modules["theano.gpuarray"]
    if gpuarray.pygpu is None:
        raise ThreadCtxError("Theano cannot import pygpu. Install pygpu 0.7.6 from conda-forge.")
    if any(device.startswith("cuda") for device in wanted.values()):
        cuda_api.initialize()
    if not gpuarray.pygpu_activated:  # what an attempt left behind when it failed half-way
        gpuarray.init_dev.devmap.clear()
        graphs.contexts().clear()
    for name, device in wanted.items():
        if device == "cpu":
            raise DeviceError(f"The context {name!r} needs a GPU. Leave it out to use the CPU.")
        _check_not_taken(name, device)
    for name, device in wanted.items():
        if name not in graphs.contexts():
            names.start(name, device)
    if gpuarray.gpuarray_shared_constructor not in gpuarray.theano.shared.constructors:
        gpuarray.use("")  # moves new variables, and computation, to the GPU
