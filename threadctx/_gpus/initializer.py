"""Initializers that bind the workers of other people's pools."""

from __future__ import annotations

import dis
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from threadctx._gpus import claims, pool_start, waiting
from threadctx._gpus.assignment import RoundRobin
from threadctx._scope import hooks
from threadctx._scope.binding import bind_thread, capture
from threadctx._scope.scope import Binding, gpu_context
from threadctx._scope.targets import parse_many


def make_initializer(target: object = None) -> Callable[..., None]:
    """A pool initializer, or a DataLoader's `worker_init_fn`, that binds each worker.

    None captures the caller's context now. With a list, or "all", threads get the GPUs round-robin
    and a DataLoader's workers get them by worker number. Other processes claim one, as `claim_gpu`
    does, but keep every GPU visible under its usual number. CUDA starts when the result is called.

    For example:

        ThreadPoolExecutor(8, initializer=make_initializer("all"))
    """
    bind_if_initializer(make_initializer, target, sys._getframe().f_back)
    return Initializer([capture()] if target is None else parse_many(target))


def bind_if_initializer(called: object, target: object, caller: FrameType | None = None) -> bool:
    """Binds the worker if a pool has `called` as its initializer. Returns whether it did."""
    if not _is_starting_a_worker(caller or sys._getframe(1)):
        return False

    def bind() -> None:
        if target is None:
            raise TypeError("Write initializer=make_initializer(), with the parentheses.")
        # Each worker makes one of its own, so none is the dealer, and they claim their GPUs.
        Initializer(parse_many(target), made_in=0).bind(None)

    pool_start.initialize(called, bind)
    return True


def _is_starting_a_worker(frame: FrameType) -> bool:
    """A pool throws its initializer's result away, and keeps that of a task."""
    if frame.f_globals.get("__name__") not in hooks.POOL_MODULES:
        return False
    later = (step for step in dis.get_instructions(frame.f_code) if step.offset > frame.f_lasti)
    return next(later).opname == "POP_TOP"


def check_for_our_pools(initializer: object) -> None:
    if initializer is not None and not callable(initializer):
        raise TypeError("initializer must be a callable")
    function = getattr(initializer, "func", initializer)
    if function is gpu_context or function is make_initializer or isinstance(function, Binding):
        raise TypeError(
            "This pool binds its workers itself. In place of that initializer, write "
            'devices="cuda1", or devices="all".'
        )


class Initializer:
    def __init__(self, bindings: list[Binding], made_in: int | None = None) -> None:
        self._turns = RoundRobin(bindings)
        self._made_in = os.getpid() if made_in is None else made_in

    def __call__(self, worker_id: int | None = None) -> None:
        pool_start.initialize(self, lambda: self.bind(worker_id))

    def bind(self, worker_id: int | None) -> None:
        bindings = self._turns.gpus
        if worker_id is not None:
            bind_thread(self._turns.working(bindings[worker_id % len(bindings)]))
        elif len(bindings) == 1 or os.getpid() == self._made_in:
            bind_thread(self._turns.working(self._turns.next_gpu()))
        elif threading.current_thread() is threading.main_thread():
            claims.claim_for_process(bindings, waiting.Terms(), narrow=False)
        else:
            bind_thread(claims.ThreadClaims(bindings).binding())

    def __reduce__(self) -> tuple[Any, ...]:
        return make_initializer, (self._turns.gpus,), {"_dealer": self._made_in}

    def __setstate__(self, state: dict[str, int]) -> None:
        self._made_in = state["_dealer"]  # the key that version 0.1.0 wrote


hooks.bind_if_initializer = bind_if_initializer
make_initializer.__module__ = "threadctx"
