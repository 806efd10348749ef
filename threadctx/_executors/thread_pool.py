"""A thread pool whose tasks run bound."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from threadctx._errors import DriverError
from threadctx._executors.private_streams import QueuePatch, order_submission, run_on_stream
from threadctx._gpus.assignment import RoundRobin
from threadctx._gpus.initializer import check_for_our_pools
from threadctx._gpus.outcomes import Outcomes
from threadctx._scope import entries
from threadctx._scope.calls import call_bound, run_task
from threadctx._scope.scope import Binding, current_binding
from threadctx._scope.targets import parse_many
from threadctx._scope.tokens import get_token

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    _Parameters = ParamSpec("_Parameters")

_Result = TypeVar("_Result")


class GpuThreadPoolExecutor(ThreadPoolExecutor):
    """A ThreadPoolExecutor that binds each task. Making one initialises nothing.

    Workers get `devices`, a list or "all", round-robin, and by default there is at least one for
    each. With no `devices`, each task gets the context that its submitter had, or none. The tasks
    of `map` get its caller's, even when `buffersize` submits them later.

    The initializer runs on the worker's GPU, or with no `devices` in the context that the pool was
    made in. It runs again when a worker moves off a failing GPU, and when it moves back. The pool
    can serve as asyncio's default executor.

    With `private_streams`, each worker has its own stream (see `current_stream()`). A task sees
    the work that its submitter had queued on the default stream, or on the current stream of
    PyTorch, CuPy or Theano. Its own work is finished when its future resolves. A later pool reuses
    the streams, their cached memory and their cuBLAS workspaces.

    For example:

        with GpuThreadPoolExecutor(8, devices="all") as pool:
            results = list(pool.map(work, items))
    """

    _threadctx_inherits = False  # tells inherit_in_threads() to leave its tasks alone

    def __init__(
        self,
        max_workers: int | None = None,
        thread_name_prefix: str = "",
        initializer: Callable[..., object] | None = None,
        initargs: tuple[Any, ...] = (),
        *,
        devices: object = None,
        private_streams: bool = False,
    ) -> None:
        check_for_our_pools(initializer)
        self._bindings = [] if devices is None else parse_many(devices)
        self._private_streams = private_streams
        self._queue_patch = QueuePatch() if private_streams else None
        start = None if initializer is None else partial(initializer, *initargs)
        creator = current_binding() if initializer and not self._bindings else None
        # Not a method: a worker that held the pool would keep it from being collected.
        self._workers = _Workers(self._bindings, start, creator, private_streams)
        super().__init__(max_workers, thread_name_prefix, self._workers.start)
        if max_workers is None:
            self._max_workers = max(self._max_workers, len(self._bindings))
        if len({gpu._ref for gpu in self._bindings[: self._max_workers]}) > 1:
            self._workers.outcomes = Outcomes()

    def submit(
        self,
        fn: Callable[_Parameters, _Result],
        /,
        *args: _Parameters.args,
        **kwargs: _Parameters.kwargs,
    ) -> Future[_Result]:
        if type(fn) is _Mapped:
            where, fn = fn.binding, fn.function
        else:
            where = None if self._bindings else current_binding()
        scope = get_token()
        task: tuple[Any, ...] = fn, args, kwargs or None, scope
        if self._private_streams:
            order_submission()
            task = run_on_stream, (fn, args, kwargs), None, scope
        if not self._bindings:
            return super().submit(run_task, where, *task)
        futures: list[Callable[[], Any]] = []
        future = super().submit(self._workers.run, task, _kind_of(fn), futures)
        futures.append(weakref.ref(future))  # an error's traceback keeps this list
        return future

    def map(
        self,
        fn: Callable[..., _Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **newer: Any,
    ) -> Iterator[_Result]:
        # With Python 3.14's `buffersize`, tasks are submitted by whoever reads the results.
        if newer.get("buffersize") is not None and not self._bindings:
            fn = _Mapped(current_binding(), fn)
        return super().map(fn, *iterables, timeout=timeout, chunksize=chunksize, **newer)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        super().shutdown(wait, cancel_futures=cancel_futures)
        self._queue_patch = None


def _kind_of(function: object) -> int:
    function = function.func if type(function) is partial else function
    return id(getattr(function, "__code__", type(function)))


class _Mapped:
    """A function, with the context that map() was called in."""

    def __init__(self, binding: Binding | None, function: Callable[..., Any]) -> None:
        self.binding, self.function = binding, function

    def __call__(self, *args: Any) -> Any:
        """Reached only if a subclass's submit() has wrapped this."""
        if self.binding is None:
            return self.function(*args)
        return call_bound(self.binding, self.function, args, {})


class _Workers:
    """The GPU of each worker, which is another one while its own is failing."""

    def __init__(
        self,
        gpus: list[Binding],
        initializer: Callable[[], object] | None,
        creator: Binding | None,
        private_streams: bool,
    ) -> None:
        self._gpus, self._initializer, self._creator = RoundRobin(gpus), initializer, creator
        self._private_streams = private_streams
        self.outcomes: Outcomes | None = None  # if there are several GPUs to compare
        self._own = threading.local()  # made now, in case gevent has patched it since the import

    def start(self) -> None:
        self._own.queue_patch = self._private_streams and QueuePatch()  # it may outlive the pool
        with suppress(DriverError):  # an error here would break the whole pool
            entries.unbind_thread()  # inherit_in_threads() may have bound it
        if not self._gpus.gpus:
            return self._initialize(self._creator)
        self._own.assigned, self._own.current = self._gpus.next_gpu(), None
        if self._initializer is None:
            return None
        try:
            gpu = self._gpus.working(self._own.assigned)
        except DriverError:
            return None  # each task reports it, and tries again
        return self._initialize(gpu)

    def run(self, task: tuple[Any, ...], kind: int, futures: list[Callable[[], Any]]) -> Any:
        """Notes how the task fares. `futures` has its future, once submit() has returned."""
        own, started = self._own, time.monotonic()
        gpu = self._gpus.working(own.assigned, own.current)
        try:
            if gpu is not own.current:
                self._initialize(gpu)  # what the initializer made belongs to the last GPU
            result = run_task(gpu, *task)
        except Exception as error:
            if self.outcomes and gpu.device is not None:
                rest = self.outcomes.failed(gpu.device, error, kind)
                if futures:  # as the last callback, the rest holds up this worker and no caller
                    futures[0]().add_done_callback(lambda _: time.sleep(rest))
                else:
                    time.sleep(rest)
            raise
        if self.outcomes and gpu.device is not None:
            self.outcomes.succeeded(gpu.device, time.monotonic() - started, kind)
        return result

    def _initialize(self, gpu: Binding | None) -> None:
        if self._initializer is not None:
            run_task(gpu, self._initializer, ())
        self._own.current = gpu


GpuThreadPoolExecutor.__module__ = "threadctx"
