"""Event loops and servers. The code for each is imported only after it is."""

from __future__ import annotations

from functools import partial
from importlib import import_module

from threadctx._patching.import_hook import when_imported
from threadctx._scope import hooks

# For each kind: a host's module, and our function that makes scopes reach it.
_HOSTS: dict[hooks.HostKind, dict[str, str]] = {
    "event loops": {"asyncio": "event_loops:follow", "trio": "event_loops:follow"},
    "compiled loops": {"uvloop": "event_loops:follow_uvloop"},
    "threads": {"anyio": "anyio:reach_threads"},
    "greenlets": {"gevent": "gevent:reach_greenlets", "eventlet": "eventlet:reach_greenlets"},
}


def _reach(kind: hooks.HostKind) -> None:
    def call(path: str, host: object) -> None:
        module, _, name = path.partition(":")
        getattr(import_module(f"{__name__}.{module}"), name)(host)

    for name, path in _HOSTS[kind].items():
        when_imported(name, partial(call, path))


hooks.reach_hosts = _reach
