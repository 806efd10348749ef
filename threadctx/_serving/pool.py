"""The methods that every serving pool has."""

from __future__ import annotations

import contextlib
import operator
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from threadctx._callbacks import CallbackThread
from threadctx._errors import ThreadCtxError
from threadctx._follow.tasks import running_loop
from threadctx._serving.backend import Backend, NotJoined, padded
from threadctx._serving.futures import PoolFuture
from threadctx._serving.requests import Request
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


class Pool(Generic[_Result]):
    def __init__(self, backend: Backend, max_batch_size: Any, max_waiting: Any) -> None:
        self._max_batch_size = whole_number("max_batch_size", max_batch_size, 1) or 1
        self._max_waiting = whole_number("max_waiting", max_waiting, 0)
        self._backend, self._prepare, self._callbacks = backend, backend.prepare, CallbackThread()
        self._scheduler = Scheduler(backend, self._max_batch_size, self._max_waiting)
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
        if (library := running_loop()) is None:
            raise ThreadCtxError("acall() needs asyncio or trio. Elsewhere, use submit().")
        done = library.Event()
        if library.__name__ == "trio":
            schedule = library.lowlevel.current_trio_token().run_sync_soon
        else:
            schedule = library.get_running_loop().call_soon_threadsafe
        request = self._scheduler.submit(
            Request(self._prepare(args, kwargs), None, schedule, done.set)
        )
        try:
            await done.wait()
        except BaseException:
            self._scheduler.withdraw(request)
            raise
        return request.result()  # type: ignore[no-any-return]

    def map(self, items: Iterable[Any], /) -> Iterator[_Result]:
        """The result for each item, in order: `for scores in pool.map(items): ...`.

        It reads a few batches ahead, so `items` may be endless.
        """
        scheduler, started = self._scheduler, deque[Request]()
        per_batch, replicas = self._max_batch_size, len(scheduler.slots)
        ahead = (replicas + 2) * per_batch
        if self._max_waiting is not None:  # leave room in the queue for other callers
            ahead = min(ahead, replicas + self._max_waiting // 2)
        failures: list[Exception] = []
        try:
            for call in _until_failure((self._prepare((item,), {}) for item in items), failures):
                started.append(scheduler.submit(Request(call), is_limited=False))
                while started and (started[0].is_done or len(started) >= ahead):
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
            if failures:
                raise failures.pop()
        finally:
            for request in started:
                scheduler.withdraw(request)

    def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        """Pay every replica's first-call costs now, with an example call: `pool.warm_up(x)`."""
        call, max_rows = self._prepare(args, kwargs), self._max_batch_size
        counts = {1}
        if call.key is not None and call.rows < max_rows:
            sizes = range(call.rows, max_rows + 1, call.rows) if self._backend.pads else [max_rows]
            # For each padded size, the largest batch that it takes.
            counts.update({padded(rows, max_rows): rows // call.rows for rows in sizes}.values())
        for slot in list(self._scheduler.slots):
            for count in [1, *sorted(counts - {1}, reverse=True)]:  # the rest fit in the largest
                with contextlib.suppress(NotJoined):
                    self._scheduler.call_on(slot, call, partial(self._warm_up, count))

    def _warm_up(self, count: int, replica: Any, calls: Any) -> list[None]:
        self._backend.warm_up(replica, calls * count)
        return [None]

    def stats(self) -> dict[str, Any]:
        """Counts of `calls`, `batches` and calls `waiting`, and in `devices` each GPU's calls.

        With replay it adds how many were `replayed`. `not_replayed_because` and
        `not_batched_because` have a count for each reason.
        """
        return self._scheduler.stats() | self._backend.stats()

    def close(self) -> None:
        """Finish the calls that have been made, refuse others, and free the GPU's memory.

        Leaving `with pool:` does the same, and so does dropping the pool.
        """
        if self._scheduler.close(not _has_interrupted_a_future()):
            self._callbacks.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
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
