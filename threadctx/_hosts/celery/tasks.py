"""Runs a Celery task bound: its arguments' loading, its signals and hooks, and its body."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from celery.app import trace
from celery.exceptions import Ignore

from threadctx._patching.patches import patch, wrap
from threadctx._scope import entries
from threadctx._scope.calls import run_task
from threadctx._scope.scope import Binding


class _Delivered(threading.local):
    """The task that the pool gave this thread, until its body starts."""

    name: str | None = None
    failure: Exception | None = None  # why the thread got no context


_delivered = _Delivered()
is_leaving = False  # this child got no context, so its task goes back to the queue for another


def run_delivered(
    own_binding: Callable[[], Binding],
    trace_task: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Calls Celery's tracer, which does all of the above."""
    name = args[0]
    if _is_celerys_own(name):
        return trace_task(*args, **kwargs)
    has_started = False

    def start() -> Any:
        nonlocal has_started
        has_started = True
        return trace_task(*args, **kwargs)

    _delivered.name = name
    try:
        try:
            return run_task(own_binding(), start, ())
        except Exception as error:
            if has_started:
                raise
            _delivered.failure = error  # only an error from the body reaches the task's caller
        return start()
    finally:
        _delivered.name = _delivered.failure = None


def bind_bodies(app: Any, own_binding: Callable[[], Binding]) -> None:
    for name, task in app.tasks.items():
        if not _is_celerys_own(name):
            _bind_body(task, own_binding)


def _is_celerys_own(name: str) -> bool:
    return name.startswith("celery.")


@patch("celery", "Task.run, Task.__call__", essential=True)
def _bind_body(task: Any, own_binding: Callable[[], Binding]) -> None:
    """With `use_gpus`, they run bound."""

    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _delivered.name == task.name:
            _delivered.name = None
            if is_leaving:
                # Unlike Reject this needs no acks_late, and unlike retry() it uses up no retry.
                task.signature_from_request().apply_async()
                raise Ignore
            if _delivered.failure is not None:
                raise _delivered.failure
        elif entries.is_bound():  # called by another task, whose scope it must keep
            return function(*args, **kwargs)
        return run_task(own_binding(), function, args, kwargs)

    if trace.task_has_custom(task, "__call__"):
        wrap(type(task), "__call__", call)
    else:
        wrap(task, "run", call)
