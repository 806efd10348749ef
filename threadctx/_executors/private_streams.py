"""Runs a pool's tasks on private streams.

They are blocking streams, so the driver orders each against the default stream, in both
directions. It does not order them against each other. So where two tasks meet, one of them goes
on in the default stream.
"""

from __future__ import annotations

import queue
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from threadctx._driver import cuda_api
from threadctx._driver.streams import DEFAULT_STREAM, Stream, new_stream, relaxed
from threadctx._locks import ForkSafeLock
from threadctx._patching.patches import patch, undo, wrap
from threadctx._scope import registry
from threadctx._scope.contexts import ContextRef, for_context
from threadctx._scope.stream_scope import StreamScope, running

# Streams are reused and never destroyed: the libraries' allocators cache memory under them.
_spare: dict[Hashable, list[Stream]] = {}
_open_scopes: set[StreamScope] = set()
_filled_by_tasks: weakref.WeakSet[object] = weakref.WeakSet()  # queues


class _Worker(threading.local):
    def __init__(self) -> None:
        self.streams: dict[ContextRef, _Loan] = {}

    def stream_in(self, context: ContextRef) -> Stream:
        loan = self.streams.get(context)
        if loan is None or not loan.stream.is_alive():
            loan = self.streams[context] = _Loan(context)
        return loan.stream


class _Loan:
    """A stream that one thread has until it ends."""

    def __init__(self, context: ContextRef) -> None:
        # A thread takes over a stream for which its libraries already keep memory.
        adapters = registry.active() if context.primary else []
        affinity = filter(None, [relaxed(adapter._stream_affinity) for adapter in adapters])
        spare = _spare.setdefault((context, *affinity), [])
        self.stream = _take_from(spare) or new_stream(blocking=True)
        weakref.finalize(self, spare.append, self.stream)


def _take_from(spare: list[Stream]) -> Stream | None:
    with suppress(IndexError):
        while True:
            if (stream := spare.pop()).takes_work():
                return stream
    return None


_worker = _Worker()


def run_on_stream(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`args` outlive the task's GPU work, so their memory cannot be reused under it."""
    handle = cuda_api.current_context()
    if handle is None:
        return function(*args, **kwargs)
    context = for_context(handle)
    scope = running.scope = StreamScope(_worker.stream_in(context))
    _open_scopes.add(scope)
    try:
        # Libraries return to the primary context at will, where no other context's stream works.
        if context.primary:
            scope.switch(registry.active())
        elif scope.stream.is_green():
            scope.stream.follow_default()
            scope.switch(registry.active())
            cuda_api.pop_context()  # a library that starts may have set its device
            cuda_api.push_context(handle)
        result = function(*args, **kwargs)
    except BaseException:
        with suppress(Exception):  # the first error wins
            _finish(scope, context)
        raise
    _finish(scope, context)
    return result


def _finish(scope: StreamScope, context: ContextRef) -> None:
    running.scope, stream = None, scope.stream
    _open_scopes.discard(scope)
    scope.close()
    if not stream.takes_work():  # the task reset the context, or left a capture open
        del _worker.streams[context]
        return
    stream.follow_default()  # other libraries queue their work there
    stream.synchronize()


def order_submission() -> None:
    """Makes a task that is about to be submitted see the work that this thread has queued."""
    if not cuda_api.initialized_here():
        return
    streams = registry.current_streams()
    if scope := running.scope:
        if not scope.stream.is_alive():
            return
        streams = [scope.stream, *(each for each in streams if each.handle != scope.stream.handle)]
        scope.return_to_default()  # there it can safely read and drop the new task's results
    for stream in streams:
        stream.join_default()
    if not _open_scopes:  # with no task running, waiting for every blocking stream is free
        DEFAULT_STREAM.join_default()


class QueuePatch:
    """`queue` is patched while any of these exists, since that slows every put and get."""

    _count, _lock = 0, ForkSafeLock()

    def __init__(self) -> None:
        with self._lock:
            QueuePatch._count += 1
            if QueuePatch._count == 1:
                _order_queues(self)
        weakref.finalize(self, QueuePatch._release).atexit = False

    @classmethod
    def _release(cls) -> None:
        with cls._lock:
            cls._count -= 1
            if not cls._count:
                undo("queue", "put, get")


@patch("queue", "put, get")
def _order_queues(holder: QueuePatch) -> None:
    """While a pool has private streams, a task that takes what a task put goes on in the default
    stream.
    """
    for kind, suffix in (
        (queue.Queue, ""),
        (queue.SimpleQueue, ""),
        (queue.SimpleQueue, "_nowait"),
    ):
        wrap(kind, f"put{suffix}", _put)
        wrap(kind, f"get{suffix}", _get)


def _put(put: Callable[..., Any], self: object, /, *args: Any, **kwargs: Any) -> Any:
    if running.scope:
        _filled_by_tasks.add(self)
    return put(self, *args, **kwargs)


def _get(get: Callable[..., Any], self: object, /, *args: Any, **kwargs: Any) -> Any:
    item = get(self, *args, **kwargs)
    if (scope := running.scope) and self in _filled_by_tasks:
        scope.return_to_default()
        DEFAULT_STREAM.join_default()  # for libraries that hold current_stream()
    return item
