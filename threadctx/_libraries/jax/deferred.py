"""A `jax.default_device` that names a GPU by number, and looks it up only when JAX reads it.

JAX takes nothing but a Device, and has none until its back end has started. It may start on any
thread, in the middle of any scope, so the look-up has to happen where the setting is read.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

from threadctx._errors import DeviceError
from threadctx._patching.patches import patch, replace

_read_setting: Callable[[], Any] | None = None  # as it is stored, with no look-up


@dataclass(eq=False)
class _DeferredDevice:
    number: int
    number_of: Callable[[Any], int | None]
    without_gpus: Any  # the setting that it hides

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """JAX logs every setting that is not an instance of this."""
        return sys.modules["jax"].Device  # type: ignore[no-any-return]

    def find(self) -> Any:
        devices = {self.number_of(device): device for device in sys.modules["jax"].local_devices()}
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


def default_device(
    number: int, number_of: Callable[[Any], int | None]
) -> AbstractContextManager[object]:
    """`number_of(device)` gives CUDA's number for one of JAX's devices, or None."""
    hidden = _stored()
    if type(hidden) is _DeferredDevice:
        hidden = hidden.without_gpus
    device = _deferred_device(number, number_of, hidden)
    if not _look_up_on_reading():
        device = device.find()  # which starts JAX
    return sys.modules["jax"].default_device(device)  # type: ignore[no-any-return]


def chosen_device() -> Any:
    """This thread's default: a Device, a scope's number, "cpu" or None. Starts nothing."""
    stored = _stored()
    if type(stored) is _DeferredDevice:
        return stored.number
    return None if isinstance(stored, str) and stored != "cpu" else stored


def _stored() -> Any:
    return _read_setting() if _read_setting else sys.modules["jax"].config.jax_default_device


@patch("jax", "default_device.value")
def _look_up_on_reading() -> None:
    """A scope's device is looked up only when JAX needs it, so that no scope starts JAX."""
    global _read_setting
    setting = sys.modules["jax"].default_device
    read = type(setting).value.__get__

    def value(self: Any) -> Any:
        stored = read(self)
        return stored.find() if type(stored) is _DeferredDevice else stored

    _read_setting = lambda: read(setting)  # noqa: E731
    members = {"__slots__": (), "value": property(value)}
    replace(setting, "__class__", type(type(setting).__name__, (type(setting),), members))
