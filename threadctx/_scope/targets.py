"""Reads every spelling of a target.

Case and surrounding spaces are ignored, and a GPU's name wins over a Theano context of that name.
True, None, bytes and negative numbers are refused. So is "gpu-5", with up to three digits, which
could be a number or a UUID.
"""

from __future__ import annotations

import re
import reprlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from operator import index as as_integer
from typing import Any

from threadctx._driver import cuda_api
from threadctx._driver.devices import Device, devices, unknown_device
from threadctx._errors import DeviceError
from threadctx._scope import hooks, registry
from threadctx._scope.contexts import ContextRef, for_context, for_device
from threadctx._scope.scope import Binding, gpu_context

_NUMBER = re.compile(r"(?:(?:cuda|gpu)\s*[:_]?\s*)?([0-9]+)|cuda|gpu")
_UUID = re.compile(r"(?:gpu|mig)-[0-9a-f][0-9a-f-]*")
_NUMBER_OR_UUID = re.compile(r"gpu-([0-9]{1,3})")
_PCI_BUS_ID = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-7])")
_MAX_DEVICES, _MAX_LISTED = 1 << 16, 1 << 12
_MAX_TARGET, _MAX_LIST = 256, 8192  # characters
_SPELLINGS = "a name such as 'cuda0', a number, a UUID, a PCI bus id, or 'cpu'"


def parse(target: Any) -> ContextRef:
    if isinstance(target, str):
        return _parse_text(str(target))
    if type(target) is int:
        return _numbered(target)
    if isinstance(target, cuda_api.Handle):
        return for_context(target)
    _refuse_bytes(target)
    if isinstance(target, Device):
        return _parse_text(target.uuid)
    for adapter in registry.active():
        if (known := adapter.as_target(target)) is not None:
            return registry.ref_for(known)
    if type(target).__name__ not in ("bool", "bool_"):
        try:
            return _numbered(as_integer(target))
        except TypeError:
            pass
    raise DeviceError(f"{target!r:.200} is not a GPU. Give {_SPELLINGS}, or use capture().")


def means_all(targets: object) -> bool:
    if not isinstance(targets, str):
        return False
    _check_length(targets, _MAX_LIST, "A list of GPUs")
    return targets.strip().lower() == "all"


def ray_gave_no_gpu() -> bool:
    """Ray hides the other GPUs from a task or actor that has some, but none from one with none."""
    ray: Any = sys.modules.get("ray")
    if not hasattr(ray, "get_gpu_ids") or not ray.is_initialized():
        return False
    mode = getattr(ray.get_runtime_context().worker, "mode", None)
    return mode == ray.WORKER_MODE and not ray.get_gpu_ids()


def parse_many(targets: Any) -> list[Binding]:
    """Bindings for "all", for text with commas, for a list, or for one target."""
    _refuse_bytes(targets)
    if means_all(targets):
        if ray_gave_no_gpu():
            raise DeviceError("Ray gave this task or actor no GPU. Set its num_gpus, or use 'cpu'.")
        targets = [device.index for device in devices()]
        if not targets:
            raise unknown_device("'all' selects nothing")
    elif isinstance(targets, str):
        targets = [part for part in targets.split(",") if part.strip()]
    elif not isinstance(targets, Iterable) or getattr(targets, "ndim", None) == 0:
        targets = [targets]
    bindings = [gpu_context(target) for target in islice(targets, _MAX_LISTED + 1)]
    if len(bindings) > _MAX_LISTED:
        raise DeviceError(
            f"The list of devices has over {_MAX_LISTED:,} entries. Name each GPU once: workers "
            "are assigned them in turn."
        )
    if not bindings:
        raise DeviceError("The list of devices is empty. Name at least one, or give 'all'.")
    for adapter in registry.active():
        adapter._before_making_workers()
    return bindings


def _refuse_bytes(target: object) -> None:
    if isinstance(target, (bytes, bytearray, memoryview)):
        raise DeviceError(f"{reprlib.repr(target)} is bytes. Name GPUs in text: decode it first.")


def _check_length(text: str, longest: int, what: str) -> None:
    if len(text) > longest:
        raise DeviceError(
            f"{what} has at most {longest:,} characters, and {reprlib.repr(text)} has "
            f"{len(text):,}. Give {_SPELLINGS}."
        )


def _numbered(index: int) -> ContextRef:
    if not 0 <= index < _MAX_DEVICES:
        raise DeviceError(f"{index} is not a GPU's number. They count from 0; for none, say 'cpu'.")
    return for_device(index)


def _parse_text(text: str) -> ContextRef:
    _check_length(text, _MAX_TARGET, "A target")
    text = text.strip()
    lower = text.lower()
    if lower == "cpu":
        return ContextRef("cpu")
    if number := _NUMBER.fullmatch(lower):
        return _numbered(int(number[1] or 0))
    if number := _NUMBER_OR_UUID.fullmatch(lower):
        raise unknown_device(
            f"{text!r} is ambiguous: it could be GPU number {int(number[1])}, or the GPU whose "
            f"UUID begins with 'GPU-{number[1]}'. Write 'cuda{int(number[1])}' for the first, or "
            "more of the UUID for the second"
        )
    if _UUID.fullmatch(lower):
        return _search(text, lambda device: device.uuid.lower().startswith(lower))
    if address := _pci_address(lower):
        return _search(text, lambda device: _pci_address(device.pci_bus_id.lower()) == address)
    if re.fullmatch(r"[^\W\d][\w.-]*", text) and not re.fullmatch(r"cuda-\d+", lower):
        return ContextRef(text, partial(_locate_named, text))  # Theano may not have started yet
    raise unknown_device(f"{text!r} is not a GPU: expected {_SPELLINGS}")


def _pci_address(text: str) -> tuple[int, ...] | None:
    match = _PCI_BUS_ID.fullmatch(text)
    return tuple(int(part or "0", 16) for part in match.groups()) if match else None


def _search(text: str, matches: Callable[[Device], bool]) -> ContextRef:
    def locate(may_initialize: bool) -> ContextRef:
        if may_initialize:
            cuda_api.initialize()  # quicker than asking a helper process
        found = [device for device in devices() if matches(device)]
        if len(found) != 1:
            raise unknown_device(f"{text!r} matches {'several GPUs' if found else 'no GPU'}")
        return for_device(found[0].index)

    return ContextRef(text, locate)


def _locate_named(name: str, may_initialize: bool) -> ContextRef:
    for adapter in registry.active():
        if (context := adapter.as_target(name)) is not None:
            return registry.ref_for(context)
    raise unknown_device(
        f"{name!r} is neither a GPU nor a context name that Theano has started: "
        f"expected {_SPELLINGS}"
    )


hooks.parse_target = parse
