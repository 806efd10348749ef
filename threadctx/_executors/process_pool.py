"""A process pool with one GPU to each worker."""

from __future__ import annotations

import multiprocessing
import operator
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from multiprocessing.context import BaseContext
from typing import TYPE_CHECKING, Any, TypeVar

from threadctx._callbacks import GuardedFuture
from threadctx._errors import ThreadCtxError
from threadctx._executors.broadcasts import Broadcast
from threadctx._executors.supervisor import Task, WorkerSupervisor
from threadctx._gpus import children
from threadctx._gpus.initializer import check_for_our_pools

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    _Arguments = ParamSpec("_Arguments")

_Result = TypeVar("_Result")

_supervisors: weakref.WeakSet[WorkerSupervisor] = weakref.WeakSet()


class GpuProcessPoolExecutor(ProcessPoolExecutor):
    """A ProcessPoolExecutor whose workers are new interpreters that each see one GPU, as cuda0.

    Workers spread evenly over `devices`, one for each by default, and tasks run bound. It
    initialises nothing in this process, and works whether or not something else has.

    A worker that dies, or meets a sticky CUDA error, fails only its own task and is replaced.
    While no worker can start, tasks fail with BrokenProcessPool.

    Each worker holds a claim and has the settings of `child_env`, which also explains `numbers`.
    Its driver reads them before the main script is imported again, so a script that sets
    CUDA_VISIBLE_DEVICES at its top chooses the pool's GPUs and does not move a worker.

    `mp_context` can only be "spawn". A daemonic process, such as a Celery child, cannot use a pool.

    For example:

        with GpuProcessPoolExecutor(devices="all") as pool:
            scores = list(pool.map(train, seeds))
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        devices: object = "all",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        max_tasks_per_child: int | None = None,
        mp_context: BaseContext | None = None,
        numbers: bool = False,
    ) -> None:
        if multiprocessing.current_process().daemon:
            raise ThreadCtxError(
                "This process is a daemonic worker, as those of multiprocessing.Pool, Celery and "
                "DataLoader are, so it may not start a process pool. Use GpuThreadPoolExecutor "
                "here, or subprocess with env=child_env(...), or make the pool in the parent."
            )
        check_for_our_pools(initializer)
        if mp_context is not None and mp_context.get_start_method() != "spawn":
            raise ValueError(
                "GPU workers must be new interpreters. Leave out mp_context, or give 'spawn'."
            )
        gpus = children.gpus_of(devices)
        self._max_workers = len(gpus) if max_workers is None else operator.index(max_workers)
        if self._max_workers < 1 or (max_tasks_per_child is not None and max_tasks_per_child < 1):
            raise ValueError("max_workers and max_tasks_per_child must be greater than 0")
        # The base class's own machinery is not started: one lost worker breaks all of it.
        start = partial(initializer, *initargs) if initializer is not None else None
        self._supervisor = WorkerSupervisor(
            gpus, self._max_workers, start, max_tasks_per_child, numbers
        )
        _supervisors.add(self._supervisor)
        weakref.finalize(self, self._supervisor.close).atexit = False

    def submit(
        self,
        fn: Callable[_Arguments, _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> Future[_Result]:
        task = Task(GuardedFuture(self._supervisor.callbacks), (fn, args, kwargs))
        self._supervisor.add([task])
        return task.future

    def broadcast(
        self,
        fn: Callable[_Arguments, _Result],
        /,
        *args: _Arguments.args,
        **kwargs: _Arguments.kwargs,
    ) -> list[Future[_Result]]:
        """Run `fn` once in each worker, after the tasks submitted so far and before later ones.

        It starts every worker. The futures, one for each, cannot be cancelled. The future of a
        worker whose GPU is failing gets an error. A worker that starts later first repeats the
        earlier broadcasts, in order.

        For example:

            concurrent.futures.wait(pool.broadcast(load_weights, path))
        """
        broadcast = Broadcast((fn, args, kwargs), self._max_workers)
        log = partial(self._supervisor.broadcasts.add, broadcast)
        barrier, tasks = threading.Barrier(self._max_workers, action=log), list[Task]()
        while broadcast.pickles:  # the log must not keep them
            future = GuardedFuture[_Result](self._supervisor.callbacks)
            future.set_running_or_notify_cancel()
            Future.add_done_callback(future, broadcast.note_outcome)
            tasks.append(Task(future, broadcast.pickles.pop(), barrier, len(tasks)))
        self._supervisor.add(tasks)
        return [task.future for task in tasks]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._supervisor.close(wait, cancel_futures)

    def __exit__(self, kind: Any, *details: Any) -> None:
        self.shutdown(cancel_futures=kind is KeyboardInterrupt)

    def _force_shutdown(self, operation: str) -> None:
        """Behind Python 3.14's terminate_workers() and kill_workers()."""
        self.shutdown(wait=False, cancel_futures=True)
        for worker in filter(None, [slot.worker for slot in self._supervisor.slots]):
            getattr(worker.process, operation)()


def _finish_all() -> None:
    for supervisor in list(_supervisors):
        supervisor.close()


threading._register_atexit(_finish_all)  # type: ignore[attr-defined]
GpuProcessPoolExecutor.__module__ = "threadctx"
