"""Scopes pause with their greenlet. See ../_scope/DESIGN.md."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from threadctx._follow.pausing import (
    PausedScopes,
    scopes_for_new_greenlet,
    start_greenlet_scopes,
    swap_greenlet_scopes,
)
from threadctx._scope import hooks

_PAUSED = "_threadctx_scopes"
hub_tests: list[Callable[[Any], bool]] = []


def follow_greenlets() -> bool:
    """Follows those of this thread. Returns whether the running one is inside its first."""
    import greenlet

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        swap_greenlet_scopes(list(map(_scopes_of, _owners(greenlets[1]))))
        if earlier is not None:
            earlier(event, greenlets)

    _reach_schedulers()
    owners = _owners(greenlet.getcurrent())
    start_greenlet_scopes(_scopes_of(owners[0]))
    swap_greenlet_scopes(list(map(_scopes_of, owners)))
    earlier = greenlet.settrace(on_switch)
    return owners[0].parent is None


def _owners(greenlet: Any) -> list[Any]:
    """Those whose scopes are open while this one runs, outermost first: it and its parents, as far
    as a hub. One that has its parent's Context, as in SQLAlchemy, is part of its parent's task.
    """
    owners: list[Any] = []
    while (parent := greenlet.parent) is not None:
        for is_hub in hub_tests:
            if is_hub(parent) or is_hub(greenlet):
                return [greenlet, *reversed(owners)]
        if greenlet.gr_context is None or greenlet.gr_context is not parent.gr_context:
            owners.append(greenlet)
        greenlet = parent
    return [greenlet, *reversed(owners)]


def _scopes_of(greenlet: Any) -> PausedScopes:
    return vars(greenlet).get(_PAUSED) or vars(greenlet).setdefault(_PAUSED, PausedScopes())  # type: ignore[no-any-return]


def hand_scope_to(greenlet: Any) -> None:
    if (scopes := scopes_for_new_greenlet()) is not None:
        vars(greenlet)[_PAUSED] = scopes


@functools.cache
def _reach_schedulers() -> None:
    hooks.reach_hosts("greenlets")


def in_green_thread() -> bool:
    # Monkey-patching makes a greenlet's id the identifier of its "thread".
    current = sys.modules["greenlet._greenlet"].getcurrent()
    thread = vars(threading)["_active"].get(id(current))
    is_real = thread is None or isinstance(thread, threading._DummyThread)
    return current.parent is not None and not is_real


hooks.follow_greenlets, hooks.in_green_thread = follow_greenlets, in_green_thread
