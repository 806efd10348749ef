"""Lets a pool replay the step of the training that is started through it."""

from __future__ import annotations

import copy
from collections import Counter
from contextvars import ContextVar
from typing import Any

from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.pool.step import Step


class Trainer:
    """Keeps a replaying duplicate of the model's present train function."""

    def __init__(self, model: Any, counts: Counter[str | None]) -> None:
        self.model: Any = model
        self.counts = counts
        self._latest: tuple[Any, Any] = None, None

    def replaying(self, function: Any) -> Any:
        if (latest := self._latest)[0] is not function:
            with compile_lock:
                if (latest := self._latest)[0] is not function:
                    duplicate = copy.copy(function)
                    duplicate.function = Step(function.function, self.counts)
                    latest = self._latest = function, duplicate
        return latest[1]

    def close(self) -> None:
        self.model, self._latest = None, (None, None)


trainer: ContextVar[Trainer | None] = ContextVar("threadctx trainer", default=None)


def step_for(model: Any, function: Any) -> Any:
    """What to call in place of one of the model's functions."""
    found = trainer.get()
    if found is None or found.model is not model or not hasattr(function, "function"):
        return function
    return found.replaying(function) if function is model.train_function else function


def view_with(model: Any, **functions: Any) -> Any:
    """The model with other functions. copy.copy() would duplicate its weights."""
    view = object.__new__(type(model))
    vars(view).update(vars(model), **functions)
    return view
