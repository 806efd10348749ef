"""The futures of a pool. Their callbacks run on a thread that no replica is waiting for."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from threadctx._serving.backend import Call
from threadctx._serving.locks import wait_unless_endless
from threadctx._serving.requests import Request
from threadctx._serving.scheduler import Scheduler

_Result = TypeVar("_Result")

_log = logging.getLogger("threadctx")


class CallbackThread:
    def __init__(self) -> None:
        self._executors: dict[int, ThreadPoolExecutor] = {}  # by process

    def run(self, callback: Callable[[], object]) -> None:
        unrun = [callback]  # a submit that fails may leave its work in the executor's queue
        try:
            if os.getpid() not in self._executors:
                self._executors.setdefault(
                    os.getpid(), ThreadPoolExecutor(1, "threadctx callbacks")
                )
            self._executors[os.getpid()].submit(_run_once, unrun)
        except BaseException:  # no thread can start, or Python is exiting
            _run_once(unrun)

    def finish(self) -> None:
        if executor := self._executors.pop(os.getpid(), None):
            with suppress(RuntimeError):  # a callback is closing the pool, and cannot join itself
                executor.shutdown()


def _run_once(unrun: list[Callable[[], object]]) -> None:
    try:
        while unrun:
            unrun.pop()()
    except BaseException:
        _log.exception("The callback of a pool's future raised.")


class PoolFuture(Future[_Result]):
    """Waiting for it raises if it could never end."""

    def __init__(self, scheduler: Scheduler, call: Call, callbacks: CallbackThread) -> None:
        super().__init__()
        self._scheduler, self._callback_thread, self._resolver = scheduler, callbacks, 0
        self._request = Request(call, self)
        scheduler.submit(self._request)

    def cancel(self) -> bool:
        try:
            return super().cancel()
        finally:
            if self.cancelled() and self._scheduler.withdraw(self._request):
                self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> _Result:
        try:
            self._check_wait(timeout)
            return super().result(timeout)
        finally:
            self = None  # type: ignore[assignment]  # or its error's traceback would hold it

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_wait(timeout)
        return super().exception(timeout)

    def add_done_callback(self, fn: Callable[[Future[_Result]], object]) -> None:
        super().add_done_callback(partial(_call_back, fn))

    def _check_wait(self, timeout: float | None) -> None:
        if timeout is None and not self._request.is_done:
            wait_unless_endless(self._request, lambda seconds: wait([self], seconds).done)

    def _start(self) -> bool:
        return (self.cancelled() or not self.done()) and self.set_running_or_notify_cancel()

    def _resolve(self, value: Any, error: BaseException | None) -> None:
        self._resolver = threading.get_ident()
        with suppress(InvalidStateError):  # its caller has set it
            self.set_result(value) if error is None else self.set_exception(error)
        self._resolver = 0


def _call_back(fn: Callable[[Any], object], future: Any) -> None:
    if future._resolver == threading.get_ident():
        future._callback_thread.run(partial(fn, future))
    else:
        fn(future)
