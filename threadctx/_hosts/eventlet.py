"""eventlet's hub and green threads."""

from typing import Any

from threadctx._follow.greenlets import hand_scope_to, hub_tests
from threadctx._patching.patches import patch, wrap


@patch("eventlet", "greenlet's trace function, GreenThread", essential=True)
def reach_greenlets(eventlet: Any) -> None:
    """Scopes pause with their green thread, and a new one starts in them."""
    hubs = eventlet.hubs._threadlocal  # get_hub() would make one

    def initialize(original: Any, thread: Any, *args: Any, **kwargs: Any) -> None:
        original(thread, *args, **kwargs)
        hand_scope_to(thread)

    wrap(eventlet.greenthread.GreenThread, "__init__", initialize)
    hub_tests.append(lambda each: getattr(getattr(hubs, "hub", None), "greenlet", None) is each)
    _reach_plain_greenlets(eventlet.greenthread)


@patch("eventlet", "spawn_n")
def _reach_plain_greenlets(greenthread: Any) -> None:
    """The greenlet starts in its spawner's scope."""

    def spawn(original: Any, *args: Any, **kwargs: Any) -> Any:
        timer, greenlet = original(*args, **kwargs)
        hand_scope_to(greenlet)
        return timer, greenlet

    wrap(greenthread, "_spawn_n", spawn)
