"""The methods that every serving pool has."""

from __future__ import annotations

import itertools
import math
import operator
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from numbers import Real
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from threadctx._callbacks import CallbackThread
from threadctx._errors import ThreadCtxError
from threadctx._serving.backend import Backend
from threadctx._serving.futures import PoolFuture, loop_waiter
from threadctx._serving.requests import Call, Request
from threadctx._serving.scheduler import Scheduler

if TYPE_CHECKING:
    from typing_extensions import Self

_Result = TypeVar("_Result")


def whole_number(name: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} is a whole number: give {least} or more, not {value!r}.")
    return operator.index(value)


def _seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) <= math.inf:
        raise ValueError(f"{name} is a time in seconds: give a number above 0, not {value!r}.")
    return float(value)


class Pool(Generic[_Result]):
    def __init__(
        self, backend: Backend, max_batch_size: Any, max_waiting: Any, queue_timeout: Any
    ) -> None:
        self._max_batch_size = whole_number("max_batch_size", max_batch_size, 1) or 1
        limits = (
            whole_number("max_waiting", max_waiting, 0),
            _seconds("queue_timeout", queue_timeout),
        )
        self._backend, self._prepare, self._callbacks = backend, backend.prepare, CallbackThread()
        self._scheduler = Scheduler(backend, self._max_batch_size, *limits)
        weakref.finalize(self, self._scheduler.close, False).atexit = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        """Call the model, from any thread: `scores = pool(x)`."""
        return self._scheduler.call(self._prepare(args, kwargs))  # type: ignore[no-any-return]

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[_Result]:
        """Start a call, and return at once: `pool.submit(x).result()`."""
        return PoolFuture(self._scheduler, self._prepare(args, kwargs), self._callbacks)

    async def acall(self, /, *args: Any, **kwargs: Any) -> _Result:
        """Call it from an asyncio or trio task: `await pool.acall(x)`.

        A call that is cancelled before it starts is dropped.
        """
        wait, schedule, notify = loop_waiter()
        self._scheduler.submit(
            [request := Request(self._prepare(args, kwargs), None, schedule, notify)]
        )
        try:
            await wait()
        except BaseException:
            self._scheduler.withdraw(request)
            raise
        return request.result()  # type: ignore[no-any-return]

    def many(self, items: Iterable[Any], /, **keywords: Any) -> list[_Result]:
        """A list with the result for each item: `vectors = pool.many(texts)`.

        The request is taken whole or refused whole. If an item fails, it raises that one's error.
        """
        requests = self._submit(items, keywords)
        try:
            return [self._whole(request.result()) for request in requests]
        except BaseException:
            self._withdraw(requests)
            raise

    async def amany(self, items: Iterable[Any], /, **keywords: Any) -> list[_Result]:
        """As `many`, from an asyncio or trio task: `vectors = await pool.amany(texts)`."""
        wait, schedule, notify = loop_waiter()
        ended, streams = itertools.count(1), self._backend.streams

        def on_end() -> None:
            if next(ended) == len(requests) or (
                streams and any(streams.has(each.value) for each in requests)
            ):
                notify()

        requests = self._submit(items, keywords, schedule, on_end)
        try:
            if requests:
                await wait()
            return [self._whole(each.result()) for each in requests if each.is_done]
        except BaseException:
            self._withdraw(requests)
            raise

    def map(self, items: Iterable[Any], /, **keywords: Any) -> Iterator[_Result]:
        """The result for each item, in order: `for scores in pool.map(items): ...`.

        It reads a few batches ahead, so `items` may be endless. Other calls go before its own, and
        neither `max_waiting` nor `queue_timeout` applies to it.
        """
        scheduler, started, failures = self._scheduler, deque[Request](), list[Exception]()
        ahead = (len(scheduler.slots) + 2) * self._max_batch_size
        try:
            for call in _until_failure(self._calls_for(items, keywords), failures):
                request = Request(call)
                request.is_bulk, request.is_limited = True, False
                scheduler.submit([request])
                started.append(request)
                while started and (started[0].is_done or len(started) >= ahead):
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
            if failures:
                raise failures.pop()
        finally:
            self._withdraw(started)

    def _calls_for(self, items: Iterable[Any], keywords: dict[str, Any]) -> Iterator[Call]:
        if isinstance(items, (str, bytes)):
            raise TypeError(f"Give a list of items, not the one item {items!r:.80}.")
        return (self._prepare((item,), keywords) for item in items)

    def _whole(self, result: Any) -> Any:
        """A stream would hold its replica while the later items wait for one."""
        if self._backend.streams and self._backend.streams.has(result):
            del result  # or the traceback would keep it open
            raise ThreadCtxError("many() cannot give streams. Use map(), and read each in turn.")
        return result

    def _submit(self, items: Any, keywords: dict[str, Any], *notice: Any) -> list[Request]:
        """The list has a request for each item by the time that the first has run."""
        if requests := self._requests_for(items, keywords, notice):
            self._scheduler.submit(requests)
        return requests

    def _requests_for(self, items: Any, keywords: dict[str, Any], notice: Any) -> list[Request]:
        """More than a few items are bulk, and wait as one folded request if they can be joined."""
        few = max(self._max_batch_size // 4, 1)
        can_fold = self._backend.takes_items and self._max_batch_size > 1
        if can_fold and isinstance(items, (list, tuple)) and len(items) > few:
            first = self._prepare((items[0],), keywords)
            if first.key is not None:
                return Request(first, None, *notice).fold(list(items[1:]))
        requests = [Request(call, None, *notice) for call in self._calls_for(items, keywords)]
        for request in requests:
            request.is_bulk = len(requests) > few
        return requests

    def _withdraw(self, requests: deque[Request] | list[Request]) -> None:
        """It drops them too, with any results that they have."""
        while requests:
            self._scheduler.withdraw(requests.pop())

    def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        """Pay every replica's first-call costs now, with an example call: `pool.warm_up(x)`."""
        calls = [self._prepare(args, kwargs)]

        def run(replica: Any, prepared: Any) -> list[None]:
            calls[:] = prepared  # so that it is preprocessed once
            self._backend.warm_up(replica, *prepared)
            return [None]

        for slot in list(self._scheduler.slots):
            self._scheduler.call_on(slot, calls[0], run)

    def stats(self) -> dict[str, Any]:
        """Totals of `calls`, `batches`, `errors`, `rejected`, `queue_seconds` and `run_seconds`.

        `waiting` is the number in the queue, and `devices` has each GPU's calls. With replay it
        adds how many were `replayed`, and in `memory` the recordings' bytes on each GPU.
        `not_replayed_because` and `not_batched_because` have a count for each reason.
        """
        return self._scheduler.stats() | {"memory": {}} | self._backend.stats()

    def close(self) -> None:
        """Finish the calls that have been made, refuse others, and free the GPU's memory.

        Leaving `with pool:` does the same, and so does dropping the pool. If Ctrl-C ends that
        block, the calls that are waiting are cancelled.
        """
        if self._scheduler.close(not _has_interrupted_a_future()):
            self._callbacks.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind is KeyboardInterrupt:
            self._scheduler.cancel_waiting()
        self.close()


def _has_interrupted_a_future() -> bool:
    """A signal handler may have, and then a worker cannot resolve that future until it returns."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return threading.current_thread() is threading.main_thread() and Future.__module__ in modules


def _until_failure(items: Iterator[Any], failures: list[Exception]) -> Iterator[Any]:
    """So that the results of what was read before an error are still given."""
    try:
        yield from items
    except Exception as error:
        failures.append(error)
