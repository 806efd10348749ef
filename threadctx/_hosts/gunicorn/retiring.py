"""Takes a gunicorn worker out of service after a sticky CUDA error, so that it is replaced."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from threadctx._gpus.sticky_errors import sticky_error
from threadctx._hosts.middleware import refuse_asgi, refuse_wsgi
from threadctx._patching.patches import patch, wrap
from threadctx._scope.scope import Binding

_Check = Callable[[], bool]


@patch("gunicorn", "a worker's app, post_request and notify")
def watch(worker: Any, binding: Binding) -> None:
    """With our hooks, a worker is replaced after a sticky CUDA error.

    Requests that it had accepted, and not started, get 503. Each kind of worker is checked at
    the earliest point that it offers.
    """
    kinds = {kind.__name__ for kind in type(worker).__mro__}
    retire_if_failed = checker(worker, binding, is_alone="SyncWorker" in kinds)
    users_hook = worker.cfg.post_request

    def post_request(worker: Any, request: Any, environ: Any, response: Any) -> None:
        retire_if_failed()
        users_hook(worker, request, environ, response)

    def heartbeat(notify: Any, /, *args: Any, **kwargs: Any) -> Any:
        retire_if_failed()
        return notify(*args, **kwargs)

    def run_checked(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as afterwards:
            if kinds & {"ThreadWorker", "AsyncWorker"}:
                afterwards.callback(setattr, worker, "wsgi", worker.wsgi)  # for worker_exit
                worker.wsgi = _checked_wsgi(worker.wsgi, retire_if_failed)
            elif "ASGIWorker" in kinds:
                afterwards.callback(setattr, worker, "asgi", worker.asgi)
                worker.asgi = _checked_asgi(worker.asgi, retire_if_failed)
            elif "UvicornWorker" in kinds:  # which calls no hook for a request
                _check_uvicorns_requests(worker.config, retire_if_failed)
            return run(*args, **kwargs)

    wrap(worker, "notify", heartbeat)
    wrap(worker, "run", run_checked)
    worker.cfg.set("post_request", post_request)


def checker(worker: Any, binding: Binding, *, is_alone: bool = False) -> _Check:
    """A function that retires the worker after a sticky error, and says whether it has retired."""
    has_retired = False

    def retire_if_failed() -> bool:
        nonlocal has_retired
        if not has_retired and (cause := sticky_error(binding, is_alone=is_alone)):
            has_retired = True
            if not is_alone:
                _stop_accepting(getattr(worker, "sockets", []))  # a dirty worker has none
            worker.log.error("Worker %s is leaving. %s", worker.pid, cause)
            worker.alive = False
            os.kill(os.getpid(), signal.SIGTERM)  # every kind takes this as a graceful stop
        return has_retired

    return retire_if_failed


def _stop_accepting(listeners: list[Any]) -> None:
    """Swaps the listening sockets for an unused one: some workers go on accepting for a second."""
    with socket.socket(socket.AF_UNIX) as unknown:
        unknown.bind("")
        unknown.listen()
        unknown.setblocking(False)
        for listener in listeners:
            if listener.fileno() >= 0:
                os.dup2(unknown.fileno(), listener.fileno(), inheritable=False)


def _checked_wsgi(app: Any, retire_if_failed: _Check) -> Any:
    """Checks before the response ends. At post_request, the client may have sent another."""

    def checked(environ: Any, start_response: Any) -> Any:
        try:
            if retire_if_failed():
                return refuse_wsgi(start_response)
            return app(environ, start_response)
        finally:
            response = getattr(start_response, "__self__", None)
            if retire_if_failed() and hasattr(response, "force_close"):
                response.force_close()  # type: ignore[union-attr]

    return checked


def _checked_asgi(app: Any, retire_if_failed: _Check) -> Any:
    async def checked(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http" and retire_if_failed():
            return await refuse_asgi(scope, send)
        try:
            await app(scope, receive, send)
        finally:
            retire_if_failed()

    return checked


def _check_uvicorns_requests(config: Any, retire_if_failed: _Check) -> None:
    load = config.load

    def load_checked() -> None:
        load()
        config.loaded_app = _checked_asgi(config.loaded_app, retire_if_failed)

    config.load = load_checked
