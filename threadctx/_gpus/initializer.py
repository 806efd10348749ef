"""Initializers that bind the workers of other people's pools."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from threadctx._gpus import claims, pool_start, waiting
from threadctx._gpus.assignment import RoundRobin
from threadctx._scope.binding import bind_thread, capture
from threadctx._scope.scope import Binding
from threadctx._scope.targets import parse_many


def make_initializer(target: object = None) -> Callable[..., None]:
    """A pool initializer, or a DataLoader's `worker_init_fn`, that binds each worker.

    None captures the caller's context now. With a list, or "all", threads get the GPUs round-robin
    and a DataLoader's workers get them by worker number. Other processes claim one, as `claim_gpu`
    does, but keep every GPU visible under its usual number. CUDA starts when the result is called.

    For example:

        ThreadPoolExecutor(8, initializer=make_initializer("all"))
    """
    return Initializer([capture()] if target is None else parse_many(target))


class Initializer:
    def __init__(self, bindings: list[Binding]) -> None:
        self._turns = RoundRobin(bindings)
        self._made_in = os.getpid()

    def __call__(self, worker_id: int | None = None) -> None:
        pool_start.initialize(self, lambda: self._bind(worker_id))

    def _bind(self, worker_id: int | None) -> None:
        bindings = self._turns.gpus
        if worker_id is not None:
            bind_thread(self._turns.working(bindings[worker_id % len(bindings)]))
        elif len(bindings) == 1 or os.getpid() == self._made_in:
            bind_thread(self._turns.working(self._turns.next_gpu()))
        else:
            if threading.current_thread() is threading.main_thread():
                claims.claim_for_process(bindings, waiting.Terms(), narrow=False)
            else:
                bind_thread(claims.ThreadClaims(bindings).binding())

    def __reduce__(self) -> tuple[Any, ...]:
        return make_initializer, (self._turns.gpus,), {"_dealer": self._made_in}

    def __setstate__(self, state: dict[str, int]) -> None:
        self._made_in = state["_dealer"]  # the key that version 0.1.0 wrote


make_initializer.__module__ = "threadctx"
