"""asyncio and trio enter a task's Context with `Context.run`. uvloop does so in compiled code."""

from __future__ import annotations

from typing import Any

from threadctx._follow import tasks
from threadctx._follow.switching import scheduling_steps
from threadctx._patching.patches import patch, replace

_CALLBACKS_PLACE = {
    **dict.fromkeys(("call_soon", "call_soon_threadsafe"), 1),
    **dict.fromkeys(("call_later", "call_at", "add_reader", "add_writer"), 2),
}


def follow(library: Any) -> None:
    tasks.follow_loops()


@patch("uvloop", "Loop's ways to schedule a callback")
def follow_uvloop(uvloop: Any) -> None:
    """Before Python 3.14, a callback or a task's step runs on its `Context`'s GPU.

    Without this, a scope that would pause on uvloop is refused.
    """
    for name, at in _CALLBACKS_PLACE.items():
        replace(uvloop.Loop, name, scheduling_steps(getattr(uvloop.Loop, name), at))
    tasks.wrapped_loops.append(uvloop.Loop)
