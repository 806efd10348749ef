"""Keeps a failed initializer from hanging `multiprocessing.Pool`.

That pool replaces a worker whose initializer raised, for ever, and never tells the caller.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

_Result = TypeVar("_Result")


def initialize(initializer: object, set_up: Callable[[], _Result]) -> _Result:
    """Calls `set_up`, on behalf of a function that may be a pool's `initializer`.

    If that fails in such a pool, each task tries it again first, and so fails with its error.
    """
    worker = _worker_starting_with(initializer)
    try:
        return set_up()
    except Exception:
        if worker is None:
            raise
    inbox, outbox, _, _, *options = worker._args
    succeeded: list[_Result] = []

    def run(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if not succeeded:
            succeeded.append(set_up())
        return function(*args, **kwargs)

    def next_task() -> tuple[Any, ...] | None:
        if (task := inbox.get()) is None:
            return None
        job, index, function, *arguments = task
        return job, index, partial(run, function), *arguments

    worker._target(SimpleNamespace(get=next_task), outbox, None, (), *options)
    sys.exit()


def _worker_starting_with(initializer: object) -> Any:
    """The pool's Thread or Process that is calling `initializer` before its first task, or None."""
    if (pool := sys.modules.get("multiprocessing.pool")) is None:
        return None
    worker: Any
    for worker in (threading.current_thread(), sys.modules["multiprocessing"].current_process()):
        if getattr(worker, "_target", None) is pool.worker and "_threadctx" not in vars(worker):
            worker._threadctx, given = True, worker._args[2]
            return worker if getattr(given, "func", given) is initializer else None
    return None
