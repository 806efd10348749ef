"""The methods that every serving pool has."""

from __future__ import annotations

import contextlib
import operator
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from threadctx._core.errors import ThreadCtxError
from threadctx._inherit.tasks import running_loop
from threadctx._serving.back_end import BackEnd, NotJoined
from threadctx._serving.batches import padded
from threadctx._serving.dispatch import Dispatcher, Request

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
    def __init__(self, back_end: BackEnd, max_batch_size: Any, max_waiting: Any) -> None:
        self._most_rows = whole_number("max_batch_size", max_batch_size, 1)
        self._most_waiting = whole_number("max_waiting", max_waiting, 0)
        self._back_end, self._prepare = back_end, back_end.prepare
        self._dispatcher = Dispatcher(back_end, self._most_rows, self._most_waiting)
        weakref.finalize(self, self._dispatcher.close, False).atexit = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> _Result:
        """Call the model, from any thread: `scores = pool(x)`."""
        return self._dispatcher.call(self._prepare(args, kwargs))  # type: ignore[no-any-return]

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[_Result]:
        """Start a call, and return at once: `pool.submit(x).result()`."""
        future: Future[_Result] = Future()
        request = self._dispatcher.submit(self._prepare(args, kwargs), future=future)
        future.add_done_callback(partial(_withdraw, weakref.ref(self._dispatcher), request))
        return future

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
        request = self._dispatcher.submit(self._prepare(args, kwargs), None, schedule, done.set)
        try:
            await done.wait()
        except BaseException:
            self._dispatcher.withdraw(request)
            raise
        return request.result()  # type: ignore[no-any-return]

    def map(self, items: Iterable[Any], /) -> Iterator[_Result]:
        """The result for each item, in order: `for scores in pool.map(items): ...`.

        It reads a few batches ahead, so `items` may be endless.
        """
        dispatcher, started = self._dispatcher, deque[Request]()
        per_batch, replicas = self._most_rows or 1, len(dispatcher.slots)
        ahead = (replicas + 2) * per_batch
        if self._most_waiting is not None:  # leave room in the queue for other callers
            ahead = min(ahead, replicas + self._most_waiting // 2)
        failures: list[Exception] = []
        try:
            for call in _until_failure((self._prepare((item,), {}) for item in items), failures):
                started.append(dispatcher.submit(call, is_limited=False))
                while started and (started[0].is_done or len(started) >= ahead):
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
            if failures:
                raise failures.pop()
        finally:
            for request in started:
                dispatcher.withdraw(request)

    def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        """Pay every replica's first-call costs now, with an example call: `pool.warm_up(x)`."""
        call, most = self._prepare(args, kwargs), self._most_rows or 1
        counts = {1}
        if call.key is not None and call.rows < most:
            sizes = range(call.rows, most + 1, call.rows) if self._back_end.pads else [most]
            # For each padded size, the largest batch that it takes.
            counts.update({padded(rows, most): rows // call.rows for rows in sizes}.values())
        for slot in list(self._dispatcher.slots):
            for count in [1, *sorted(counts - {1}, reverse=True)]:  # the rest fit in the largest
                with contextlib.suppress(NotJoined):
                    self._dispatcher.with_slot(slot, self._back_end.warm_up, [call] * count)

    def stats(self) -> dict[str, Any]:
        """Counts of `calls`, `batches` and calls `waiting`, and in `devices` each GPU's calls.

        With replay it adds how many were `replayed`. `not_replayed_because` and
        `not_batched_because` have a count for each reason.
        """
        return self._back_end.stats(self._dispatcher.stats())

    def close(self) -> None:
        """Finish the calls that have been made, refuse others, and free the GPU's memory.

        Leaving `with pool:` does the same, and so does dropping the pool.
        """
        self._dispatcher.close(True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _withdraw(dispatcher: weakref.ref[Dispatcher], request: Request, future: Future[Any]) -> None:
    if future.cancelled() and (alive := dispatcher()):
        alive.withdraw(request)


def _until_failure(items: Iterator[Any], failures: list[Exception]) -> Iterator[Any]:
    """So that the results of what was read before an error are still given."""
    try:
        yield from items
    except Exception as error:
        failures.append(error)
