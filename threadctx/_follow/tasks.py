"""Attaches to event loops, so that a scope belongs to its task. See DESIGN.md."""

from __future__ import annotations

import contextvars
import sys
from contextlib import nullcontext
from functools import cache, partial
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from types import FrameType
from typing import Any

from threadctx import _errors as errors
from threadctx._follow import frames, switching
from threadctx._patching.import_hook import when_imported
from threadctx._patching.patches import patch, replace, wrap
from threadctx._scope import entries, hooks, tokens
from threadctx._scope.scope import current_binding

_SEES_EVERY_SWITCH = sys.version_info >= (3, 14)

# Classes of loop that enter a Context in compiled code, and whose callbacks have been wrapped.
wrapped_loops: list[type] = []


@cache
def follow_loops() -> None:
    _follow_switches()
    tokens.start_carrying()
    if not _SEES_EVERY_SWITCH:
        hooks.reach_hosts("compiled loops")


@patch("contextvars", "Context.run", essential=True)
def _follow_switches() -> None:
    """Once asyncio or trio is imported, the GPU follows the current `Context`. From Python 3.14,
    a watcher does that, and nothing is replaced.
    """
    if run := switching.attach():
        replace(contextvars.Context, "run", run)


def follow_running_coroutine(is_async_with: bool) -> None:
    """A block is about to open in a generator or a coroutine whose step we did not see begin."""
    stack, frame = [], sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        if frame.f_code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
            stack.append(frame)
    if not stack:
        return
    follow_loops()
    asyncio = sys.modules.get("asyncio")
    loop = asyncio and asyncio._get_running_loop()
    is_compiled = loop is not None and not isinstance(loop, asyncio.BaseEventLoop)  # type: ignore[union-attr]
    is_known = not is_compiled or _SEES_EVERY_SWITCH or isinstance(loop, tuple(wrapped_loops))
    step = switching.begin_step_late() if is_known else None
    if step is not None:
        # On other loops the next Context.run ends the step, before anything else can see it.
        if not _SEES_EVERY_SWITCH and (is_compiled or sys.version_info >= (3, 12)):
            frames.when_it_stops(_root(stack, asyncio, loop), stack, lambda pauses: step.end())
    elif not entries.task_is_followed():
        if is_async_with:
            raise errors.ScopeError(errors.TASK_NOT_FOLLOWED)
        refuse = partial(_refuse_to_pause, switching.count_opened())
        frames.when_it_stops(_root(stack, asyncio, loop), stack, refuse)


def _root(stack: list[FrameType], asyncio: Any, loop: Any) -> FrameType:
    """The frame of the task's own coroutine. An eager task has its creator's frames above it."""
    task = loop and asyncio.current_task(loop)
    frame = getattr(task and task.get_coro(), "cr_frame", None)
    return frame if frame in stack else stack[-1]


def _refuse_to_pause(mark: int, pauses: bool) -> None:
    # Before Python 3.12, an error at that moment does not run the coroutine's own exits.
    if pauses and switching.has_scopes_since(mark, close=sys.version_info < (3, 12)):
        raise errors.ScopeError(errors.TASK_NOT_FOLLOWED)


@cache
def reach_bound_threads() -> None:
    when_imported("asyncio", _reach_threadsafe_calls)


@patch("asyncio", "run_coroutine_threadsafe", essential=True)
def _reach_threadsafe_calls(asyncio: Any) -> None:
    """With `inherit()`, the task runs in its caller's context, even if no scope chose that."""
    wrap(asyncio, "run_coroutine_threadsafe", send_context_along)


def send_context_along(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps a way into a loop from another thread."""
    with (tokens.carrying_everywhere and current_binding()) or nullcontext():
        return original(*args, **kwargs)


def running_loop() -> Any:
    """The module, asyncio or trio, whose task this is; or None."""
    for name, module in (("trio", "trio.lowlevel"), ("asyncio", "asyncio")):
        try:
            if module in sys.modules and sys.modules[module].current_task():
                return sys.modules[name]
        except RuntimeError:
            continue
    return None


hooks.follow_running_coroutine = follow_running_coroutine
