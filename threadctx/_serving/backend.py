"""What the pool needs of a library."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from threadctx._scope.scope import Binding
from threadctx._serving.locks import AccessSet
from threadctx._serving.requests import Call

NO_ROW = "it does not return a row for each input"


class NotJoined(Exception):
    """These calls must run apart, and none has started. Its text is the reason, for `stats()`.

    If it `halves`, only some of them are to blame, or running one may let the rest be joined.
    """

    def __init__(self, reason: str, *, halves: bool = False) -> None:
        super().__init__(reason)
        self.halves = halves


class Backend:
    """A replica is whatever `make` returns. The pool gives each to one thread at a time."""

    # Whether each replica runs on a thread of its own, and never on a caller's.
    has_own_threads = False
    # With two, one batch computes while the other's callers have the GIL. More make the batches
    # smaller, which pays only if workers have long work on the host.
    batches_per_gpu = 2
    # The replicas of a GPU that `map` and large requests may have at once, or 0 for all.
    bulk_per_gpu = 0
    # Whether a call's `with_item(item)` makes the call for another item, on any thread.
    takes_items = False
    # What a call reads, if the model can be updated. The pool locks it along with the replica.
    reading: AccessSet | None = None
    # The results that are still being read, each of which holds its replica.
    streams: Any = None

    def make(self, gpu: Binding | None) -> Any:
        """A replica on a GPU that has its context, or with None wherever the model is."""
        raise NotImplementedError

    def device_of(self, replica: Any) -> int | None:
        raise NotImplementedError

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Runs on the caller's thread, so it may note that thread's settings."""
        raise NotImplementedError

    def preprocess(self, _: None, calls: Sequence[Any]) -> list[Any]:
        """Turns raw calls into those that `run` takes. It has one batch at a time."""
        raise NotImplementedError

    def run(self, replica: Any, calls: Sequence[Any]) -> list[Any]:
        """Joins the calls, runs them, and returns a result for each in memory of its own."""
        raise NotImplementedError

    def warm_up(self, replica: Any, call: Any) -> None:
        """Pays the first-call costs of this call, and of batches of calls like it."""
        raise NotImplementedError

    def stop(self) -> None:
        """Ends and joins any threads of its own."""

    def free(self, replicas: list[Any]) -> None:
        """Empties the list, and gives the replicas' memory back."""
        raise NotImplementedError

    def stats(self) -> dict[str, Any]:
        return {}


def padded(rows: int, max_rows: int) -> int:
    """A power of two, or from 8 also half-way to the next."""
    size = 1 << (rows - 1).bit_length()
    return min(size * 3 // 4 if size > 8 and rows <= size * 3 // 4 else size, max_rows)


def largest_first(sizes: Iterable[int]) -> list[int]:
    """The order to warm up in, since the smaller ones then fit in the largest one's memory."""
    return sorted(set(sizes), reverse=True)
