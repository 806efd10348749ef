"""The queue of GpuProcessPoolExecutor, and a thread that looks after each slot for a worker."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from multiprocessing import spawn
from time import monotonic
from typing import Any

from threadctx._callbacks import CallbackThread, GuardedFuture
from threadctx._driver.devices import Device
from threadctx._errors import DriverError
from threadctx._executors.broadcasts import BroadcastLog
from threadctx._executors.worker_process import Invocation, Worker, pickled
from threadctx._gpus import children, claiming, health, workers

_LOOK_SECONDS = 0.25  # how often an empty slot looks for a GPU while there is work
_SHUT_DOWN = "The pool was shut down."

_log = logging.getLogger("threadctx")


@dataclass(eq=False)
class Task:
    """A broadcast is a task for each slot. A slot waits at their barrier, and so takes only one."""

    future: GuardedFuture[Any]
    call: Invocation | bytes
    barrier: threading.Barrier | None = None
    slot: int | None = None  # so that all broadcasts give their futures in one order

    def start(self) -> bool:
        return self.future.running() or self.future.set_running_or_notify_cancel()


@dataclass(eq=False)
class WorkerSlot:
    thread: threading.Thread = field(init=False)
    claim: claiming.Claim | None = None
    worker: Worker | None = None
    tasks_run: int = 0
    is_idle: bool = True
    failure: BaseException | None = None  # why it has no worker
    delay: float = 0
    retry_at: float = 0


class WorkerSupervisor:
    """A slot takes a task only once its worker is ready, so no task waits on a failing GPU."""

    def __init__(
        self,
        gpus: list[Device],
        size: int,
        initializer: Callable[[], object] | None,
        max_tasks: int | None,
        numbers: bool,
    ) -> None:
        self._gpus, self._size = gpus, size
        self._initializer, self._max_tasks = initializer, max_tasks
        self._edits = {gpu: children.edits_for([gpu], os.environ, numbers) for gpu in gpus}
        self._queue: deque[Task] = deque()
        self._changed, self._choosing = threading.Condition(), threading.Lock()
        self._is_closed = False
        self.broadcasts, self.callbacks = BroadcastLog(), CallbackThread()
        self.slots: list[WorkerSlot] = []

    def add(self, tasks: list[Task]) -> None:
        spawn._check_not_importing_main()  # type: ignore[attr-defined]
        with self._changed:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._queue += tasks
            idle = sum(slot.is_idle and not slot.failure for slot in self.slots)
            for _ in range(min(len(self._queue) - idle, self._size - len(self.slots))):
                slot = WorkerSlot()
                slot.thread = threading.Thread(target=self._serve, args=[slot], daemon=False)
                slot.thread.start()
                self.slots.append(slot)
            self._changed.notify_all()

    def close(self, wait: bool = False, cancel: bool = False) -> None:
        with self._changed:
            self._is_closed, dropped = True, list(self._queue) if cancel else []
            if cancel:
                self._queue.clear()
            self._changed.notify_all()
        for task in dropped:
            task.future.cancel()
            if task.barrier is not None:
                task.barrier.abort()
            if task.start():
                task.future._resolve(None, CancelledError(_SHUT_DOWN))
        if wait:
            for slot in self.slots:
                if slot.thread is not threading.current_thread():
                    slot.thread.join()
            self.callbacks.finish()

    def _serve(self, slot: WorkerSlot) -> None:
        try:
            while self._wait_for_work(slot):
                self._retire_if_spent(slot)
                self._start_worker(slot)
                if (task := self._take(slot)) is not None and task.start():
                    outcome = self._run(slot, task)
                    slot.is_idle = True  # before its caller can submit again
                    task.future._resolve(*outcome)
                    del outcome
                    self._retire_if_spent(slot)
                del task
        finally:
            self._retire(slot)

    def _wait_for_work(self, slot: WorkerSlot) -> bool:
        with self._changed:
            slot.is_idle = True
            self._changed.wait_for(lambda: self._queue or self._is_closed)
            return bool(self._queue)

    def _start_worker(self, slot: WorkerSlot) -> None:
        """Leaves the slot with a worker, or else with a failure."""
        while slot.worker is None and monotonic() >= slot.retry_at:
            try:
                self.broadcasts.check_complete()
                if (claim := self._claim_gpu(slot)) is None:
                    slot.failure = health.all_failing(gpu.index for gpu in self._gpus)
                    return
                slot.failure = None
                self._start_on(slot, claim)
            except Exception as error:
                _log.error("A worker of a GpuProcessPoolExecutor could not start.", exc_info=error)
                slot.delay = health.next_delay(slot.delay)
                slot.failure, slot.retry_at = error, monotonic() + slot.delay
            if slot.worker is None:
                self._retire(slot)

    def _claim_gpu(self, slot: WorkerSlot) -> claiming.Claim | None:
        with self._choosing:
            held = [claim.gpu for each in self.slots if (claim := each.claim)]
            if gpus := workers.open_to_another(self._gpus, held, self._size):
                slot.claim = claiming.take(workers.least_held(gpus, held))
            return slot.claim

    def _start_on(self, slot: WorkerSlot, claim: claiming.Claim) -> None:
        edits = self._edits[claim.gpu]
        try:
            slot.worker = Worker(claim, edits, self._initializer, self.broadcasts.repeat)
        except DriverError as error:
            health.set_aside(claim.gpu.index, error)
        else:
            health.restore(claim.gpu.index)
            slot.delay = slot.tasks_run = 0

    def _take(self, slot: WorkerSlot) -> Task | None:
        """A slot with no worker takes a task, to fail it, only if no other could run it."""
        with self._changed:
            if not self._queue:
                return None
            if slot.worker or self._queue[0].barrier or all(each.failure for each in self.slots):
                slot.is_idle, mine = False, (None, self.slots.index(slot))
                self._queue.remove(task := next(each for each in self._queue if each.slot in mine))
                return task
            self._changed.wait(_LOOK_SECONDS)
            return None

    def _run(self, slot: WorkerSlot, task: Task) -> tuple[Any, BaseException | None]:
        try:
            if task.barrier is not None:
                task.barrier.wait()
        except threading.BrokenBarrierError:
            return None, CancelledError(_SHUT_DOWN)
        if slot.worker is None:
            return None, slot.failure
        try:
            call = task.call if isinstance(task.call, bytes) else pickled(task.call)
            slot.tasks_run += 1
            return slot.worker.run(call), None
        except BaseException as error:
            return None, error.with_traceback(None)  # its frames would keep the task alive

    def _retire_if_spent(self, slot: WorkerSlot) -> None:
        if slot.worker and (slot.tasks_run == self._max_tasks or not slot.worker.is_usable()):
            self._retire(slot)

    def _retire(self, slot: WorkerSlot) -> None:
        if (worker := slot.worker) is not None:
            if not worker.is_usable():
                cause = "met a sticky CUDA error" if worker.has_sticky_error else "has died"
                _log.warning("Worker %s %s, and is being replaced.", worker.process.pid, cause)
            worker.stop()
        if slot.claim is not None:
            slot.claim.close()
        slot.worker = slot.claim = None
