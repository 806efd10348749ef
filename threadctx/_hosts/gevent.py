"""gevent's hub and greenlets."""

from typing import Any

from threadctx._follow.greenlets import hand_scope_to, hub_tests
from threadctx._patching.patches import patch


@patch("gevent", "greenlet's trace function, a spawn callback", essential=True)
def reach_greenlets(gevent: Any) -> None:
    """Scopes pause with their greenlet, and a new one starts in them."""
    hub_class = gevent.hub.Hub
    gevent.Greenlet.add_spawn_callback(hand_scope_to)
    hub_tests.append(lambda greenlet: isinstance(greenlet, hub_class))
