"""What a process pool has broadcast, kept so that a new worker can run it too."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from multiprocessing.reduction import ForkingPickler
from types import MethodType
from typing import Any

from threadctx._executors.worker_process import Invocation, pickled

MAX_BYTES = 256 << 20
_BYTES_PER_CALL = 2 << 10  # so that the time to repeat them all has a bound too
_BYTES_PER_HANDLE = 256 << 10  # and the descriptors that they keep open

_TOO_MANY = (
    "A worker cannot be replaced, since the pool's broadcasts have outgrown the 256 MiB that it "
    "keeps for that. Broadcast a file's path in place of its data, or make a new pool."
)


class _HandleCounter(ForkingPickler):
    """Shared tensors and connections are pickled as handles, which only one process can take."""

    shared_bytes = 0

    def reducer_override(self, thing: Any) -> Any:
        special = self._extra_reducers  # type: ignore[attr-defined]
        if type(thing) in special and not isinstance(thing, (partial, MethodType)):
            size = getattr(thing, "nbytes", None)
            self.shared_bytes += max(size if isinstance(size, int) else 0, _BYTES_PER_HANDLE)
        return NotImplemented


class Broadcast:
    """It counts once it has succeeded in any worker."""

    def __init__(self, call: Invocation, workers: int) -> None:
        (counter := _HandleCounter(stream := io.BytesIO())).dump(call)
        first, shared = stream.getvalue(), counter.shared_bytes
        self.call: Invocation | bytes = call if shared else first
        self.size = len(first) + shared
        self.pickles = [first, *(self.pickle() for _ in range(workers - 1))]
        self._failures: list[None] = []
        self._workers, self._is_known = workers, threading.Event()

    def pickle(self) -> bytes:
        return self.call if isinstance(self.call, bytes) else pickled(self.call)

    def note_outcome(self, future: Future[Any]) -> None:
        if has_failed := future.exception() is not None:
            self._failures.append(None)
        if not has_failed or len(self._failures) == self._workers:
            self._is_known.set()

    def has_succeeded(self) -> bool:
        return self._is_known.wait() and len(self._failures) < self._workers


class BroadcastLog:
    """Any call may build on the earlier ones, so it keeps them all or none."""

    def __init__(self) -> None:
        self._kept: list[Broadcast] = []
        self._equal: dict[bytes, bytes] = {}
        self._size = 0

    def add(self, broadcast: Broadcast) -> None:
        if isinstance(call := broadcast.call, bytes) and call in self._equal:
            broadcast.call, broadcast.size = self._equal[call], 0
        elif isinstance(call, bytes):
            self._equal[call] = call
        self._size += broadcast.size + _BYTES_PER_CALL
        self._kept.append(broadcast)
        if self._size > MAX_BYTES:
            self._kept, self._equal = [], {}

    def check_complete(self) -> None:
        if self._size > MAX_BYTES:
            raise BrokenProcessPool(_TOO_MANY)

    def repeat(self, run: Callable[[bytes], object]) -> None:
        for broadcast in self._kept:
            try:
                if broadcast.has_succeeded():
                    run(broadcast.pickle())
            except BaseException as error:
                raise BrokenProcessPool(
                    f"A new worker could not repeat an earlier broadcast: {error!r}. Keep what a "
                    "broadcast reads in place for as long as the pool lives."
                ) from error
