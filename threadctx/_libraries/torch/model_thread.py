"""The one thread that runs a module's Python on a device.

PyTorch keeps cuDNN's plans and a cuBLAS workspace for each thread, so others would pay again.
"""

from __future__ import annotations

import contextvars
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from threadctx._serving.locks import Job, Resource, wait_unless_endless
from threadctx._serving.workers import Worker

_Result = TypeVar("_Result")

_STOP_PATIENCE = 120  # seconds, for a compilation, or at exit for a call that may never end


class _Task(Job):
    def __init__(self, function: Callable[[], Any], thread: Resource) -> None:
        self.function: Any = partial(contextvars.copy_context().run, function)
        self.options, self.outcome, self.done = [thread], list[Any](), threading.Lock()
        self.done.acquire()

    def run(self) -> None:
        function, self.function = self.function, None
        try:
            self.outcome += function and function(), None
        except BaseException as error:
            self.outcome += None, error
        del function
        self.options = None
        self.done.release()


class ModelThread(Resource):
    """Between its callers' work it calls `step()`, which returns the seconds until it is to be
    called again, or None for after the next `wake()`. While that `is_urgent()`, callers and steps
    take turns.
    """

    def __init__(self, step: Callable[[], float | None], is_urgent: Callable[[], bool]) -> None:
        self._step, self._is_urgent, self._is_stopped = step, is_urgent, False
        self._start()

    def _start(self) -> None:
        self._tasks, self._process, self._lock = deque[_Task](), os.getpid(), threading.RLock()
        self.holder = 0
        self._worker = Worker(self._serve)

    def call(self, function: Callable[..., _Result], /, *args: Any) -> _Result:
        if self._process != os.getpid():
            self._start()
        task = _Task(partial(function, *args), self)
        with self._lock:
            if is_queued := not self._is_stopped and self.holder != threading.get_ident():
                self._tasks.append(task)
        if not is_queued:
            return function(*args)
        try:
            self._worker.post()
            if not wait_unless_endless(task, lambda seconds: task.done.acquire(timeout=seconds)):
                task.done.acquire()
        finally:
            task.function = None  # so that a call that was interrupted does not start later
        if task.outcome[1] is not None:
            raise task.outcome.pop()
        return task.outcome[0]  # type: ignore[no-any-return]

    def wake(self) -> None:
        self._worker.post()

    def _serve(self, worker: Worker) -> None:
        self.holder = threading.get_ident()
        while self._tasks or not self._is_stopped:
            for _ in range(len(self._tasks)):  # those that have come so far, so that none starves
                self._tasks.popleft().run()
                if self._is_urgent():
                    break
            pause = None if self._is_stopped else self._step()
            if pause != 0 and not self._tasks and not self._is_stopped:
                worker.sleep(pause or 0)
        self.holder = 0

    def stop(self) -> None:
        """Later calls run on their own threads."""
        if self._process == os.getpid():
            with self._lock:
                self._is_stopped = True
            self._worker.post()
            self._worker.join(_STOP_PATIENCE)
