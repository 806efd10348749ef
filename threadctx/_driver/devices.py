"""The visible GPUs, listed without initialising CUDA."""

from __future__ import annotations

import os
from dataclasses import astuple, dataclass

from threadctx import _errors as errors
from threadctx._driver import cuda_api, listing

_SETTINGS = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH")
_answers: dict[tuple[str | None, ...], list[Device]] = {}


@dataclass(frozen=True)
class Device:
    """A visible GPU. `index` is CUDA's number for it here; `total_memory` is in bytes.

    For example:

        with gpu_context(max(devices(), key=lambda gpu: gpu.total_memory)): ...
    """

    index: int
    name: str
    uuid: str
    pci_bus_id: str
    total_memory: int


def devices() -> list[Device]:
    """The visible GPUs, in CUDA's order. Initialises nothing.

    The list is empty when the driver finds none. With no driver it raises NoDriverError.

    Before CUDA has started, it asks a helper process once. That fails if the driver has not
    answered in 20 seconds, or in the number that THREADCTX_LIST_TIMEOUT gives.

    For example:

        names = [gpu.name for gpu in devices()]
    """
    if cuda_api.initialized_here():
        return [Device(*row) for row in cuda_api.query_devices()]
    return devices_seen_with(dict(os.environ))


def devices_seen_with(env: dict[str, str]) -> list[Device]:
    """The GPUs that a new process with this environment would see."""
    cuda_api.describe_driver()
    settings = tuple(env.get(name) for name in _SETTINGS)
    if settings not in _answers:
        _answers[settings] = [Device(*row) for row in listing.ask_helper(env)]
    return list(_answers[settings])


def unknown_device(problem: str) -> errors.DeviceError:
    try:
        return errors.device_error(problem, [astuple(device) for device in devices()])
    except errors.ThreadCtxError:
        return errors.device_error(problem, [])


Device.__module__ = devices.__module__ = "threadctx"
