"""Makes a pool's replicas on its GPUs, and those of a failing GPU once it has come back."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from threadctx._gpus import assignment, health
from threadctx._scope.scope import Binding
from threadctx._serving.backend import Backend
from threadctx._serving.scheduler import Scheduler

_log = logging.getLogger("threadctx")


def default_size(gpus: Sequence[Binding] | None, has_streams: bool) -> int:
    """By CUDA's default, no more than 8 streams run side by side on a GPU."""
    return len(gpus or [None]) * (8 if has_streams else 1)


def spread(
    scheduler: Scheduler,
    backend: Backend,
    gpus: Sequence[Binding] | None,
    size: int,
    lock: Any = None,
) -> None:
    """Holds `lock` while it adds a replica later. If one cannot be made now, none is kept."""
    try:
        ready, missing = assign(gpus, size) if gpus else (None, [])
        places: Sequence[Binding | None] = ready or [None] * size
        for gpu in places:
            scheduler.add(backend.make(gpu))
    except BaseException:
        scheduler.close(False)
        raise
    if missing:
        owner = weakref.ref(scheduler)
        threading.Thread(
            target=_add_later, args=(owner, backend, missing, lock), daemon=True
        ).start()


def assign(gpus: Sequence[Binding], size: int) -> tuple[list[Binding], list[Binding]]:
    """Each replica's GPU, in two lists: those that work, and those that it must wait for.

    A replica waits for a failing GPU, unless another GPU would otherwise have none.
    """
    turns, spare = assignment.RoundRobin(gpus), filter(assignment.is_working, gpus[size:])
    ready, missing = list[Binding](), list[Binding]()
    for gpu in (turns.next_gpu() for _ in range(size)):
        found = gpu if assignment.is_working(gpu) else next(spare, None)
        (ready if found else missing).append(found or gpu)
    if not ready:  # this raises, unless a GPU that was named alone works after all
        return [gpus[assignment.first_working(gpus, ())]] * size, []
    return ready, missing


def _add_later(
    owner: Callable[[], Scheduler | None], backend: Backend, missing: list[Binding], lock: Any
) -> None:
    delay = 0.0
    while missing:
        time.sleep(max(delay, min(health.wait_for(gpu.device) for gpu in missing)))
        if (scheduler := owner()) is None or scheduler.is_closed:
            return
        try:
            for gpu in list(filter(assignment.is_working, missing)):
                with lock or nullcontext():
                    scheduler.add(backend.make(gpu))
                missing.remove(gpu)
        except Exception as error:
            if not scheduler.is_closed:
                _log.error("A pool could not make its replica on a GPU that came back: %s", error)
            delay = health.next_delay(delay)
        del scheduler
