"""Futures whose callbacks run on a thread of their own, so that none can stop a pool."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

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


class GuardedFuture(Future[_Result]):
    def __init__(self, callbacks: CallbackThread) -> None:
        super().__init__()
        self._callback_thread, self._resolver = callbacks, 0

    def add_done_callback(self, fn: Callable[[Future[_Result]], object]) -> None:
        super().add_done_callback(partial(_call_back, fn))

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
