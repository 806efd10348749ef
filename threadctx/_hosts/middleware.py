"""What the ASGI and WSGI middleware share: the GPUs, inheritance, and exiting on sticky errors."""

from __future__ import annotations

import logging
import os
import re
import signal
import threading
import time
import weakref

from threadctx._driver import cuda_api
from threadctx._driver.devices import devices as visible_devices
from threadctx._driver.devices import unknown_device
from threadctx._follow.inheritance import inherit
from threadctx._gpus import health
from threadctx._gpus.assignment import LeastBusy
from threadctx._gpus.sticky_errors import sticky_error
from threadctx._locks import ForkSafeLock
from threadctx._scope.scope import Binding
from threadctx._scope.targets import means_all, parse_many

REFUSAL = b"This worker can no longer use its GPU, and is being replaced. Try again.\n"
REFUSAL_HEADERS = [
    ("content-type", "text/plain"),
    ("content-length", str(len(REFUSAL))),
    ("retry-after", "1"),
]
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
        self._gpus: LeastBusy | None = None
        self._has_sticky_error = False
        self._lock = ForkSafeLock()
        weakref.finalize(self, inherit().stop).atexit = False

    def _start(self) -> LeastBusy:
        gpus = LeastBusy(self._check_gpus())
        with self._lock:
            if self._gpus is None:
                self._gpus = gpus
            return self._gpus

    def _check_gpus(self) -> list[Binding]:
        """Checks every GPU, so that a wrong name fails all requests alike. Makes no context."""
        if self._named is None:
            cuda_api.initialize()  # quicker than asking a helper process
            return parse_many("all")
        for binding in self._named:
            if binding._ref.spelling != "cpu":
                cuda_api.initialize()
                if (binding.device or 0) >= len(visible_devices()):
                    raise unknown_device(f"There is no GPU number {binding.device}")
        return self._named

    def _end_after_sticky_error(self, gpu: Binding) -> None:
        """After each request, since the application may have caught the error."""
        if (error := sticky_error(gpu)) and not health.lasting_error():
            health.set_aside(gpu.device or 0, error, for_good=True)
        self._is_ending()

    def _is_ending(self) -> bool:
        """Starts to end the process once a sticky error is on record, whoever met it."""
        if not (health.failures and (error := health.lasting_error())):
            return False
        with self._lock:
            was_known, self._has_sticky_error = self._has_sticky_error, True
        if not was_known:
            _log.critical("%s It answers 503 now, and will end when its requests have.", error)
            threading.Thread(target=_end_process, args=[self._start()], daemon=True).start()
        return True


class Request:
    """How a request fares, for a middleware that has several GPUs to compare."""

    def __init__(self, gpus: LeastBusy, gpu: Binding, method: str, path: str) -> None:
        self._gpus, self._gpu, self._started = gpus, gpu, time.monotonic()
        self._kind = hash((method, _ID_IN_PATH.sub("/", path)))  # a path may be long
        self.status, self.is_over = 0, False

    def end(self, error: BaseException | None = None) -> None:
        """A refusal, a cancellation or a client that has left says nothing about the GPU."""
        was_over, self.is_over = self.is_over, True
        outcomes, device = self._gpus.outcomes, self._gpu.device
        if was_over or outcomes is None or device is None or self.status == 503:
            return
        if error is None and self.status < 300:
            outcomes.succeeded(device, time.monotonic() - self._started, self._kind)
        elif self.status >= 500 if error is None else _may_be_the_gpus(error):
            cause = f"HTTP status {self.status}" if error is None else error
            self._gpus.rest(self._gpu, outcomes.failed(device, cause, self._kind))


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
