"""A scope sets `jax.default_device`.

On the simulator, the CPU devices that XLA_FLAGS=--xla_force_host_platform_device_count=4 gives are
used in place of GPUs.
"""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from typing import Any

from threadctx._libraries.jax import deferred
from threadctx._patching.patches import patch, wrap
from threadctx._scope.adapter import Adapter


class JaxAdapter(Adapter):
    def scope(self, device: Any) -> AbstractContextManager[object]:
        if not isinstance(device, int):
            return self.library.default_device(device)  # type: ignore[no-any-return]
        # Asking JAX for the device would start its back end, on every GPU.
        return deferred.default_device(device, _number_of)

    def as_target(self, thing: Any) -> int | str | None:
        if not isinstance(thing, self.library.Device):
            return None
        number = _number_of(thing)
        return "cpu" if number is None and thing.platform == "cpu" else number

    def current_device(self) -> object:
        chosen = deferred.chosen_device()
        if chosen is None or isinstance(chosen, (int, str)):
            return chosen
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


@patch("jax", "starting the profiler")
def notice_profiler(jax: Any, wrapper: Any) -> None:
    """A watch gives up CUPTI first."""
    wrap(jax.profiler, "start_server", wrapper)
    if hasattr(jax.profiler, "ProfileSession"):  # where it exists, every trace starts there
        wrap(jax.profiler.ProfileSession, "start", wrapper)
    else:
        wrap(jax.profiler, "start_trace", wrapper)
