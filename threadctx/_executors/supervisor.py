"""The queue of GpuProcessPoolExecutor, and a thread that looks after each slot for a worker."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from threadctx._callbacks import CallbackThread, GuardedFuture
from threadctx._driver.devices import Device
from threadctx._errors import DriverError
from threadctx._executors.broadcasts import BroadcastLog, Repeatable
from threadctx._executors.worker_process import Invocation, Worker, pickled
from threadctx._gpus import children, claiming, health
from threadctx._gpus.workers import WorkerGpus

_LOOK_SECONDS = 0.25  # how often an empty slot looks for a GPU while there is work

_log = logging.getLogger("threadctx")


@dataclass(eq=False)
class Task:
    future: GuardedFuture[Any]
    call: Invocation | bytes

    def fail(self, error: BaseException) -> None:
        if self.future.running() or self.future.set_running_or_notify_cancel():
            self.future._resolve(None, error)


@dataclass(eq=False)
class Broadcast:
    """A task for each slot. It holds up the queue until all of them have come to it."""

    tasks: list[Task]
    repeatable: Repeatable
    arrived: set[WorkerSlot] = field(default_factory=set)


@dataclass(eq=False)
class WorkerSlot:
    thread: threading.Thread = field(init=False)
    claim: claiming.Claim | None = None
    worker: Worker | None = None
    tasks_run: int = 0
    is_idle: bool = True
    given: Task | None = None  # its part of a broadcast
    failure: BaseException | None = None  # why it has no worker
    delay: float = 0
    retry_at: float = 0


class WorkerSupervisor:
    """A slot takes a task only once its worker is ready, so no task waits on a failing GPU."""

    def __init__(
        self,
        gpus: list[Device],
        size: int,
        initializer: Invocation | None,
        max_tasks: int | None,
        numbers: bool,
    ) -> None:
        self._gpus, self._size = WorkerGpus(gpus), size
        self._initializer, self._max_tasks = initializer, max_tasks
        self._edits = {gpu: children.edits_for([gpu], os.environ, numbers) for gpu in gpus}
        self._queue: deque[Task | Broadcast] = deque()
        self._changed, self._broadcasts = threading.Condition(), BroadcastLog()
        self._is_closed, self.callbacks = False, CallbackThread()
        self.slots: list[WorkerSlot] = []

    def add(self, work: Task | Broadcast) -> None:
        with self._changed:
            if self._is_closed:
                raise RuntimeError("cannot schedule new futures after shutdown")
            self._queue.append(work)
            wanted = self._size if isinstance(work, Broadcast) else len(self._queue)
            while len(self.slots) < self._size and self._count_idle(work) < wanted:
                slot = WorkerSlot()
                slot.thread = threading.Thread(target=self._serve, args=[slot], daemon=False)
                slot.thread.start()
                self.slots.append(slot)
            self._changed.notify_all()

    def _count_idle(self, work: Task | Broadcast) -> int:
        is_task = isinstance(work, Task)
        return sum(slot.is_idle and not slot.failure for slot in self.slots) * is_task

    def close(self, wait: bool = False, cancel: bool = False) -> None:
        with self._changed:
            self._is_closed, dropped = True, list(self._queue) if cancel else []
            if cancel:
                self._queue.clear()
            self._changed.notify_all()
        for work in dropped:
            for task in work.tasks if isinstance(work, Broadcast) else [work]:
                task.future.cancel()
                task.fail(CancelledError("The pool was shut down."))
        for slot in self.slots if wait else ():
            if slot.thread is not threading.current_thread():
                slot.thread.join()
        if wait:
            self.callbacks.finish()

    def _serve(self, slot: WorkerSlot) -> None:
        try:
            while self._wait_for_work(slot):
                if slot.worker is not None and not slot.worker.is_usable():
                    self._retire(slot)
                if slot.worker is None:
                    self._start_worker(slot)
                if (task := self._take(slot)) is not None:
                    self._run(slot, task)
                    del task
        finally:
            self._retire(slot)

    def _wait_for_work(self, slot: WorkerSlot) -> bool:
        with self._changed:
            slot.is_idle = True
            return bool(
                self._changed.wait_for(lambda: slot.given or self._queue or self._is_closed)
                and (slot.given or self._queue)
            )

    def _start_worker(self, slot: WorkerSlot) -> None:
        while slot.worker is None and monotonic() >= slot.retry_at:
            try:
                self._broadcasts.check_complete()
                slot.claim = self._gpus.take(self._size)
                slot.failure = None if slot.claim else self._gpus.all_failing()
                if slot.claim is None:
                    return
                self._start_on(slot, slot.claim)
            except Exception as error:
                _log.error("A worker of a GpuProcessPoolExecutor could not start.", exc_info=error)
                slot.delay = health.next_delay(slot.delay)
                slot.failure, slot.retry_at = error, monotonic() + slot.delay
            if slot.worker is None:
                self._retire(slot)

    def _start_on(self, slot: WorkerSlot, claim: claiming.Claim) -> None:
        gpu = claim.gpu
        try:
            slot.worker = Worker(
                gpu, self._edits[gpu], self._initializer, claim.rename, self._broadcasts.repeat
            )
        except DriverError as error:
            self._gpus.release(claim, error)
        else:
            health.restore(gpu.index)
            slot.delay = slot.tasks_run = 0

    def _take(self, slot: WorkerSlot) -> Task | None:
        """A slot with no worker takes a task, to fail it, only if no other could run it."""
        with self._changed:
            head = self._queue[0] if self._queue else None
            if slot.given is None and isinstance(head, Broadcast):
                self._join(slot, head)
            task, slot.given = slot.given, None
            if task is None and isinstance(head, Task):
                if slot.worker is None and not all(other.failure for other in self.slots):
                    self._changed.wait(_LOOK_SECONDS)
                    return None
                task = head
                self._queue.popleft()
            slot.is_idle = task is None
            return task

    def _join(self, slot: WorkerSlot, broadcast: Broadcast) -> None:
        broadcast.arrived.add(slot)
        if len(broadcast.arrived) == self._size:
            for each, task in zip(self.slots, broadcast.tasks):
                each.given = task
            self._broadcasts.add(broadcast.repeatable)
            self._queue.popleft()
            self._changed.notify_all()
        self._changed.wait_for(lambda: not self._queue or self._queue[0] is not broadcast)

    def _run(self, slot: WorkerSlot, task: Task) -> None:
        if (worker := slot.worker) is None:
            return task.fail(slot.failure or BrokenProcessPool("No worker could start."))
        if not (task.future.running() or task.future.set_running_or_notify_cancel()):
            return None
        outcome: tuple[Any, BaseException | None]
        try:
            call = task.call if isinstance(task.call, bytes) else pickled(task.call)
            slot.tasks_run += 1
            outcome = worker.run(call), None
        except BaseException as error:
            outcome = None, error
        is_leaving = slot.tasks_run == self._max_tasks or not worker.is_usable()
        slot.is_idle = True  # before its caller can submit again
        task.future._resolve(*outcome)
        if is_leaving:
            self._retire(slot)
        return None

    def _retire(self, slot: WorkerSlot) -> None:
        if (worker := slot.worker) is not None:
            if not worker.is_usable():
                cause = "met a sticky CUDA error" if worker.has_sticky_error else "has died"
                _log.warning("Worker %s %s, and is being replaced.", worker.process.pid, cause)
            worker.stop()
        if slot.claim is not None:
            self._gpus.release(slot.claim)
        slot.worker = slot.claim = None
