"""Warp has one default device for the whole process. Inside a scope, each thread has its own."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from threadctx._patching.patches import patch, replace
from threadctx._scope.adapter import Adapter

_NAME = "default_device"


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.devices: list[Any] = []  # for each open scope, a GPU's number or one of Warp's


_scopes = _Scopes()


class WarpAdapter(Adapter):
    def prepare(self) -> None:
        _default_for_each_scope(sys.modules[self.library.init.__module__].Runtime)

    @contextmanager
    def scope(self, device: Any) -> Iterator[None]:
        devices = _scopes.devices
        devices.append(device)
        yield
        devices.pop()

    def as_target(self, thing: Any) -> int | str | None:
        if not isinstance(thing, sys.modules[self.library.init.__module__].Device):
            return None
        return thing.ordinal if thing.is_cuda else "cpu"

    def current_device(self) -> object:
        device = _scopes.devices[-1] if _scopes.devices else None
        target = self.as_target(device)
        return target if isinstance(target, int) else device

    def gpus_holding(self, thing: Any) -> set[int] | None:
        if not issubclass(type(thing), self.library.array):
            return None
        return {thing.device.ordinal} if thing.device.is_cuda else set()


@patch("warp", "the default device", essential=True)
def _default_for_each_scope(runtime_class: Any) -> None:
    """Inside a scope it is the scope's GPU, and `ScopedDevice` changes it for that scope alone.

    Warp's own `ScopedDevice` would change it for every thread, and would start Warp.
    """
    if not hasattr(runtime_class, "set_default_device"):
        raise AttributeError("Runtime has no set_default_device")
    replace(runtime_class, _NAME, property(_get_default, _set_default), is_new=True)


def _get_default(runtime: Any) -> Any:
    device = _scopes.devices[-1] if _scopes.devices else None
    has_gpus = "cuda:0" in runtime.device_map
    if device is None or (type(device) is int and not has_gpus):
        return vars(runtime)[_NAME]
    return runtime.get_device(f"cuda:{device}" if type(device) is int else device)


def _set_default(runtime: Any, device: Any) -> None:
    if not _scopes.devices:
        vars(runtime)[_NAME] = device
    elif _NAME in vars(runtime):
        _scopes.devices[-1] = device
    else:  # Warp is starting, and would keep this scope's GPU for good
        vars(runtime)[_NAME] = runtime.device_map.get("cuda:0", device)
