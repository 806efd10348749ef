"""The adapters that other packages name in the entry-point group `threadctx.adapters`.

No program asked for them, so one that fails is named and switched off, and raises nothing.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from threadctx._scope.adapter import Adapter

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_GROUP = "threadctx.adapters"

problems: dict[str, str] = {}  # by the entry point's value


def installed() -> list[tuple[str, Callable[[Any], Adapter]]]:
    """For each installed adapter, its library's module name and a function that loads it."""
    if not any(map(_may_have_one, sys.path)):  # importlib.metadata would slow every first scope
        return []
    from importlib.metadata import distributions

    found = {}
    for package in distributions():
        with suppress(Exception):  # its metadata is broken
            ours = (each for each in package.entry_points if each.group == _GROUP)
            found.update({(each.name, each.value): each for each in ours})
    return [(name, partial(_Guarded, found[name, value])) for name, value in sorted(found)]


def _may_have_one(folder: str) -> bool:
    try:
        names = os.listdir(folder or ".")
    except OSError:
        return os.path.isfile(folder)  # an archive
    for name in names:
        if name.endswith("-info"):
            with suppress(OSError), open(f"{folder or '.'}/{name}/entry_points.txt", "rb") as file:
                if _GROUP.encode() in file.read():
                    return True
    return False


def _guarded(name: str) -> Any:
    def call(self: _Guarded, *args: Any) -> Any:
        return self.attempt(lambda: getattr(self.inner, name)(*args), getattr(_IDLE, name)(*args))

    return call


_IDLE = Adapter(None)


class _Guarded(Adapter):
    def __init__(self, point: EntryPoint, library: Any) -> None:
        super().__init__(library)
        self._point = point
        self.inner = self.attempt(self._load, _IDLE)
        self.follows_context = self.inner.follows_context

    def _load(self) -> Adapter:
        kind = self._point.load()
        if not isinstance(kind, type) or not issubclass(kind, Adapter):
            raise TypeError("it is not a subclass of threadctx.adapters.Adapter")
        return kind(self.library)

    def attempt(self, function: Callable[[], Any], otherwise: Any = None) -> Any:
        try:
            return function()
        except Exception as error:
            self.inner, name = _IDLE, self._point.value
            if name not in problems:
                problems[name] = (
                    f"The adapter {name} failed, so scopes no longer place {self._point.name}. "
                    f"Upgrade or remove its package. It raised {type(error).__name__}: {error}"
                )
                warnings.warn(problems[name], RuntimeWarning, stacklevel=1)
            return otherwise

    @contextmanager
    def _block(self, make: Callable[[], Any]) -> Iterator[None]:
        def enter() -> Any:
            (manager := make() or nullcontext()).__enter__()
            return manager

        manager = self.attempt(enter) if self.inner is not _IDLE else None
        yield
        if manager is not None:
            self.attempt(lambda: manager.__exit__(None, None, None))

    def scope(self, device: Any) -> Any:
        return self._block(lambda: self.inner.scope(device))

    def scope_for(self, binding: Any) -> Any:
        make = self.attempt(lambda: self.inner.scope_for(binding))
        return make and partial(self._block, make)

    def use_stream(self, stream: Any) -> Any:
        return self._block(lambda: self.inner.use_stream(stream))

    prepare, describe, free_cache = map(_guarded, ["prepare", "describe", "free_cache"])
    as_target, current_device = map(_guarded, ["as_target", "current_device"])
    current_streams, gpus_holding = map(_guarded, ["current_streams", "gpus_holding"])
