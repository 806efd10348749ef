"""A scope sets `jax.default_device`.

JAX takes nothing but a Device, and has none until its back end has started, on every GPU. It may
start on any thread, in the middle of any scope. So a scope names its GPU by number, which is looked
up where the setting is read.

On the simulator, the CPU devices that XLA_FLAGS=--xla_force_host_platform_device_count=4 gives are
used in place of GPUs.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from threadctx._errors import DeviceError
from threadctx._patching.patches import patch, replace, wrap
from threadctx._scope.adapter import Adapter


class JaxAdapter(Adapter):
    def __init__(self, library: Any) -> None:
        super().__init__(library)
        # Reads the setting as it is stored, with no look-up.
        self.stored: Callable[[], Any] = lambda: library.config.jax_default_device

    def scope(self, device: Any) -> Any:
        if isinstance(device, int):
            hidden = self.stored()
            if type(hidden) is _DeferredDevice:
                hidden = hidden.without_gpus
            device = _deferred_device(device, hidden)
            if not _look_up_on_reading(self):
                device = device.find()  # which starts JAX
        return self.library.default_device(device)

    def as_target(self, thing: Any) -> int | str | None:
        if not isinstance(thing, self.library.Device):
            return None
        number = _number_of(thing)
        return "cpu" if number is None and thing.platform == "cpu" else number

    def current_device(self) -> object:
        chosen = self.stored()
        if type(chosen) is _DeferredDevice:
            return chosen.number
        if chosen is None or isinstance(chosen, str):
            return chosen if chosen == "cpu" else None
        target = self.as_target(chosen)
        return chosen if target == "cpu" else target

    def gpus_holding(self, thing: Any) -> set[int] | None:
        if not issubclass(type(thing), self.library.Array):
            return None
        numbers = map(_number_of, thing.sharding.device_set)
        return {number for number in numbers if number is not None}


def _number_of(device: Any) -> int | None:
    """CUDA's number for a device. On the simulator, several CPU devices stand in for GPUs."""
    if device.platform == "gpu":
        return device.local_hardware_id  # type: ignore[no-any-return]
    simulated = "THREADCTX_SIMULATED_GPUS" in os.environ and device.client.device_count() > 1
    return device.id if simulated and device.platform == "cpu" else None


@dataclass(eq=False)
class _DeferredDevice:
    number: int
    without_gpus: Any  # the setting that it hides

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """JAX logs every setting that is not an instance of this."""
        return sys.modules["jax"].Device  # type: ignore[no-any-return]

    def find(self) -> Any:
        devices = {_number_of(device): device for device in sys.modules["jax"].local_devices()}
        if None in devices:
            return self.without_gpus
        if self.number not in devices:
            raise DeviceError(
                f"This scope is on cuda{self.number}, which JAX has not started: it has GPUs "
                f"{list(devices)}. Add it to jax_cuda_visible_devices, or use another GPU."
            )
        return devices[self.number]


# JAX keys its compiled functions on the setting, so each meaning must have one object.
_deferred_device = cache(_DeferredDevice)


@patch("jax", "starting the profiler")
def notice_profiler(jax: Any, wrapper: Any) -> None:
    """A watch gives up CUPTI first."""
    wrap(jax.profiler, "start_server", wrapper)
    if hasattr(jax.profiler, "ProfileSession"):  # where it exists, every trace starts there
        wrap(jax.profiler.ProfileSession, "start", wrapper)
    else:
        wrap(jax.profiler, "start_trace", wrapper)


@patch("jax", "default_device.value")
def _look_up_on_reading(adapter: JaxAdapter) -> None:
    """A scope's device is looked up only when JAX needs it, so that no scope starts JAX."""
    setting = adapter.library.default_device
    read = type(setting).value.__get__

    def value(self: Any) -> Any:
        stored = read(self)
        return stored.find() if type(stored) is _DeferredDevice else stored

    adapter.stored = lambda: read(setting)
    members = {"__slots__": (), "value": property(value)}
    replace(setting, "__class__", type(type(setting).__name__, (type(setting),), members))
