"""What the ASGI and WSGI middleware share: the GPUs, inheritance, and exiting on sticky errors."""

from __future__ import annotations

import logging
import os
import re
import signal
import threading
import time
import weakref
from typing import Any

from threadctx._driver import cuda_api
from threadctx._follow.inheritance import inherit
from threadctx._gpus import children, health
from threadctx._gpus.assignment import LeastBusy
from threadctx._gpus.sticky_errors import sticky_error
from threadctx._locks import ForkSafeLock
from threadctx._scope.targets import means_all, parse_many

_REFUSAL = b"This worker can no longer use its GPU, and is being replaced. Try again.\n"
_HEADERS = {"content-type": "text/plain", "content-length": str(len(_REFUSAL)), "retry-after": "1"}
_GRACE_SECONDS = 30.0  # for requests in flight, and again for the server to stop
_ID_IN_PATH = re.compile(r"/[^/\d]*\d[^/]*")  # /items/7 and /items/8 are one kind of work

_log = logging.getLogger("threadctx")


class Middleware:
    def __init__(self, app: object, devices: object) -> None:
        if not callable(app):
            raise TypeError(
                f"GpuMiddleware wraps an application, not {app!r}: "
                "write GpuMiddleware(app, devices=...)."
            )
        # "all" waits for the first request, since a worker may see other GPUs than its master.
        self._named = None if means_all(devices) else parse_many(devices)
        self._least_busy: LeastBusy | None = None
        self._has_sticky_error = False
        self._lock = ForkSafeLock()
        weakref.finalize(self, inherit().stop).atexit = False

    def _gpus(self) -> LeastBusy:
        """Checks every GPU first, so that a wrong name fails all requests alike."""
        if self._least_busy is None:
            if self._named is None or any(gpu._ref.spelling != "cpu" for gpu in self._named):
                cuda_api.initialize()  # quicker than asking a helper process
            children.gpus_of(gpus := self._named or parse_many("all"))
            with self._lock:
                self._least_busy = self._least_busy or LeastBusy(gpus)
        return self._least_busy

    def _is_ending(self) -> bool:
        """Starts to end the process once a sticky error is on record, whoever met it."""
        if not (error := health.lasting_error()):
            return False
        with self._lock:
            was_known, self._has_sticky_error = self._has_sticky_error, True
        if not was_known:
            _log.critical("%s It answers 503 now, and will end when its requests have.", error)
            threading.Thread(target=_end_process, args=[self._gpus()], daemon=True).start()
        return True


class Request:
    """Counts as load on its GPU until it ends, and notes how it fared."""

    def __init__(self, middleware: Middleware, method: str, path: str) -> None:
        self._middleware, self._gpus = middleware, middleware._gpus()
        self._method, self._path = method, path
        self.gpu, self._ticket = self._gpus.take()
        self._started, self.status = time.monotonic(), 0
        self.is_judged = self._gpus.outcomes is not None

    def judge(self, error: BaseException | None = None) -> None:
        """A refusal, a cancellation or a client that has left says nothing about the GPU."""
        is_judged, self.is_judged = self.is_judged, False
        outcomes, device = self._gpus.outcomes, self.gpu.device
        if not is_judged or outcomes is None or device is None or self.status == 503:
            return
        kind = hash((self._method, _ID_IN_PATH.sub("/", self._path)))  # a path may be long
        if error is None and self.status < 300:
            outcomes.succeeded(device, time.monotonic() - self._started, kind)
        elif self.status >= 500 if error is None else _may_be_the_gpus(error):
            cause = f"HTTP status {self.status}" if error is None else error
            self._gpus.rest(self.gpu, outcomes.failed(device, cause, kind))

    def end(self, error: BaseException | None = None) -> None:
        self.judge(error)
        self._ticket = None  # an error's traceback would keep it
        self.look_for_sticky_error()

    def look_for_sticky_error(self) -> None:
        """The application may have caught it."""
        if (error := sticky_error(self.gpu)) and not health.lasting_error():
            health.set_aside(self.gpu.device or 0, error, for_good=True)
        self._middleware._is_ending()


def refuse_wsgi(start_response: Any) -> list[bytes]:
    start_response("503 Service Unavailable", list(_HEADERS.items()))
    return [_REFUSAL]


async def refuse_asgi(scope: Any, send: Any) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1013})  # "try again later"
        return
    headers = [(name.encode(), value.encode()) for name, value in _HEADERS.items()]
    headers += [(b"connection", b"close")] * (scope.get("http_version") == "1.1")
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": _REFUSAL})


def _may_be_the_gpus(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, ConnectionError)


def _end_process(gpus: LeastBusy) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not gpus.is_idle() and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(health.FIRST_DELAY)  # the last responses get out, and restarts cannot spin
    os.kill(os.getpid(), signal.SIGTERM)  # every server takes this as a graceful stop
    time.sleep(_GRACE_SECONDS)
    os._exit(os.EX_SOFTWARE)
