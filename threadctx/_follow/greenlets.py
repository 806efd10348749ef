"""Under gevent and eventlet, scopes pause with their greenlet, and a new one starts in them."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from threadctx._follow.pausing import scopes_for_new_greenlet, swap_greenlet_scopes
from threadctx._scope import hooks

_PAUSED = "_threadctx_scopes"
hub_tests: list[Callable[[Any], bool]] = []


def follow_greenlets() -> bool:
    """Follows those of this thread. Returns whether the one that is running is its first."""
    import greenlet

    def on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = map(_scheduled, greenlets)
        if origin is not target:
            paused = swap_greenlet_scopes(vars(target).pop(_PAUSED, None))
            if paused is not None and not origin.dead:
                vars(origin)[_PAUSED] = paused
        if earlier is not None:
            earlier(event, greenlets)

    _reach_schedulers()
    earlier = greenlet.settrace(on_switch)
    return _scheduled(greenlet.getcurrent()).parent is None


def _scheduled(greenlet: Any) -> Any:
    """The greenlet that a hub runs. One that it uses as a subroutine shares its scopes."""
    while (parent := greenlet.parent) is not None:
        for is_hub in hub_tests:
            if is_hub(parent) or is_hub(greenlet):
                return greenlet
        greenlet = parent
    return greenlet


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
