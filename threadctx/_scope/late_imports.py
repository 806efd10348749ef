"""Brings a library into the scopes that were already open when it was imported."""

from __future__ import annotations

import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from threadctx._patching.patches import patch
from threadctx._scope import entries
from threadctx._scope.adapter import Adapter
from threadctx._scope.late_hooks import add_to_open_entries
from threadctx._scope.library_hooks import LibraryHook


def join_open_scopes(
    adapter: Adapter, module_name: str, hook_for: Callable[[Any], LibraryHook | None]
) -> None:
    catch_up = partial(add_to_open_entries, adapter, hook_for)  # it says whether it is done
    behind = set(entries.bound_threads())
    if catch_up():
        behind.discard(get_ident())
    if behind:
        _catch_up_on_use(catch_up, [module_name.partition(".")[0], module_name], behind)


@patch("modules", "the class of a library's module")
def _catch_up_on_use(catch_up: Callable[[], bool], names: Sequence[str], behind: set[int]) -> None:
    """The library joins the scopes that other threads had open when it was imported.

    No thread can run another's hooks, so each runs its own when it next touches the module.
    """

    class Watched(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if (thread := get_ident()) in behind and thread not in busy:
                busy.add(thread)  # the hooks use the module too
                try:
                    if catch_up():
                        behind.discard(thread)
                finally:
                    busy.discard(thread)
                if behind.isdisjoint(entries.bound_threads()):
                    become(ModuleType)
            return ModuleType.__getattribute__(self, name)

        def __reduce__(self) -> tuple[Any, ...]:  # cloudpickle knows modules by their exact class
            return import_module, (plain[self],)

    def become(kind: type[ModuleType]) -> None:
        for module in plain:
            module.__class__ = kind

    busy: set[int] = set()
    plain = {sys.modules[name]: name for name in names if type(sys.modules[name]) is ModuleType}
    become(Watched)
