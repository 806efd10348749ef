"""A re-entrant lock that a forked child never inherits held."""

from __future__ import annotations

import os
import threading
import weakref
from operator import attrgetter
from typing import TYPE_CHECKING

_all_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


class ForkSafeLock:
    """Like threading.RLock. In a forked child it is free, unless the forking thread held it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all_locks.add(self)

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return self._lock.acquire(blocking, timeout)

    def release(self) -> None:
        self._lock.release()

    if TYPE_CHECKING:

        def __enter__(self) -> bool: ...
        def __exit__(self, *error: object) -> None: ...

    else:  # the lock's own methods: a signal handler could raise inside Python ones, and leak it
        __enter__ = property(attrgetter("_lock.__enter__"))
        __exit__ = property(attrgetter("_lock.__exit__"))


def _free_locks_of_lost_threads() -> None:
    for lock in _all_locks:
        if lock._lock.acquire(blocking=False):
            lock._lock.release()
        else:
            lock._lock = threading.RLock()


os.register_at_fork(after_in_child=_free_locks_of_lost_threads)
