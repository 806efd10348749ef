"""Runs code around the import of a module, whoever imports it, from one entry of sys.meta_path.

wrapt's import hook is not used, because it cannot run before a module's body, which the patches for
PyCUDA and Theano need.
"""

from __future__ import annotations

import importlib.util
import sys
from _thread import allocate_lock
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any

Runner = Callable[[Callable[[], None]], object]

_runners: dict[str, list[Runner]] = {}
_first_time = allocate_lock()  # taken once, and never released


def around_import(name: str, runner: Runner) -> None:
    """`runner(execute)` must call `execute()`, which runs the module's body."""
    _runners.setdefault(name, []).append(runner)
    if _first_time.acquire(blocking=False):
        sys.meta_path.insert(0, _Finder())


def after_import(name: str, callback: Callable[[], object]) -> None:
    def run(execute: Callable[[], None]) -> None:
        execute()
        callback()

    around_import(name, run)


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Calls `action(module)`, now if it has been imported. In a race, it may be called twice."""
    if name not in sys.modules:
        after_import(name, lambda: action(sys.modules[name]))
    if sys.modules.get(name) is not None:
        action(importlib.import_module(name))  # which waits, if another thread is importing it


def is_imported(module: object) -> bool:
    """For an entry of sys.modules, which is there before its body has run."""
    spec = getattr(module, "__spec__", None)
    return module is not None and not getattr(spec, "_initializing", False)


class _Finder:
    _searching: str | None = None  # Python holds its import lock around find_spec

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _runners or name == self._searching:
            return None
        outer, self._searching = self._searching, name
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = outer
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, _runners[name])  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, runners: list[Runner]) -> None:
        self._loader, self._runners = loader, runners

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        execute: Any = partial(self._loader.exec_module, module)
        for runner in self._runners:
            execute = partial(runner, execute)
        execute()
