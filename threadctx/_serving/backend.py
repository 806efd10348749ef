"""What the pool needs of a library."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from threadctx._scope.scope import Binding
from threadctx._serving.locks import AccessSet


class Call(Protocol):
    """One caller's arguments. Calls may be joined if their keys are equal, and are not None."""

    @property
    def key(self) -> Hashable | None: ...

    @property
    def rows(self) -> int: ...

    @property
    def uses_replica(self) -> bool:
        """False if it takes its own locks, and the back end counts it."""


class NotJoined(Exception):
    """These calls must run apart, and none has started. Its text is the reason, for `stats()`."""


class Backend:
    """A replica is whatever `make` returns. The pool gives each to one thread at a time."""

    # Whether to find out from real calls that one row cannot change another's answer.
    needs_row_check = False
    # Whether batches are padded to a few sizes, each of which has first-call costs.
    pads = False
    # With two, one batch computes while the other's callers have the GIL. More make the batches
    # smaller, which pays only if workers have long work on the host.
    batches_per_gpu = 2
    # Changes when the model does, so that what the pool has found out no longer holds.
    version = 0
    # What a call reads, if the model can be updated. The pool locks it along with the replica.
    reading: AccessSet | None = None

    def make(self, gpu: Binding | None) -> Any:
        """A replica on a GPU that has its context, or with None wherever the model is."""
        raise NotImplementedError

    def device_of(self, replica: Any) -> int | None:
        raise NotImplementedError

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Runs on the caller's thread, so it may note that thread's settings."""
        raise NotImplementedError

    def run(self, replica: Any, calls: Sequence[Any]) -> list[Any]:
        """Joins the calls, runs them, and returns a result for each in memory of its own."""
        raise NotImplementedError

    def warm_up(self, replica: Any, calls: Sequence[Any]) -> None:
        self.run(replica, calls)

    def free(self, replicas: list[Any]) -> None:
        """Empties the list, and gives the replicas' memory back."""
        raise NotImplementedError

    def stats(self) -> dict[str, Any]:
        return {}

    def rerun(self, replica: Any, calls: Sequence[Any]) -> list[Any]:
        """For the row check: as `run`, but it counts in no statistics."""
        raise NotImplementedError

    def have_same_inputs(self, one: Any, other: Any) -> bool:
        """For the row check."""
        raise NotImplementedError

    def agree(self, call: Any, one: Any, other: Any, *, same_kernels: bool) -> bool:
        """For the row check: whether two results differ by no more than rounding."""
        raise NotImplementedError


def padded(rows: int, max_rows: int) -> int:
    """A power of two, or from 8 also half-way to the next."""
    size = 1 << (rows - 1).bit_length()
    return min(size * 3 // 4 if size > 8 and rows <= size * 3 // 4 else size, max_rows)
