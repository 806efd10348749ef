"""Acts at a chosen moment in running Python code, through the hooks that debuggers use."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from opcode import opname
from types import FrameType
from typing import Any

# These only pass work on. An error in them would lose that work, and hang whoever waits for it.
PLUMBING = (
    *("anyio", "asgiref", "asyncio", "concurrent", "multiprocessing", "threading", "trio"),
    *("_weakrefset", "contextlib", "functools", "outcome", "queue", "threadctx", "weakref"),
)
# While a frame runs these, it is passing control down to what it awaits.
_AWAITING = ("RESUME", "JUMP_BACKWARD_NO_INTERRUPT", "SEND", "YIELD_FROM", "YIELD_VALUE")
_FREE_TOOLS = 3, 4  # the numbers that sys.monitoring reserves for nobody


class _Watched(threading.local):
    def __init__(self) -> None:
        self.actions: dict[FrameType, Callable[[bool], None]] = {}


_watched = _Watched()


def raise_in_next_code(error: BaseException) -> Callable[[], bool]:
    """Raises `error` in the next code of the user's that this thread runs: in a task, at its await.

    Returns a function that calls that off, and says whether it has happened.
    """
    previous, unraised, traced = sys.gettrace(), [error], []
    base, collecting = sys._getframe().f_back, set[int]()

    # These two go around the collector's other callbacks, which run in the same order each time.
    def first(phase: str, details: object) -> None:
        collecting.add(threading.get_ident())

    def last(phase: str, details: object) -> None:
        if phase == "stop":
            collecting.clear()

    def trace(frame: FrameType, event: str, arg: object) -> Any:
        if not unraised or str(frame.f_globals.get("__name__")).partition(".")[0] in PLUMBING:
            return None
        if event == "call":
            if threading.get_ident() in collecting or _is_finalizing(frame, base):
                return None  # Python would only print the error
            frame.f_trace, frame.f_trace_opcodes = trace, True
            traced.append(frame)
        elif event == "exception" or (event == "opcode" and _next_step(frame) not in _AWAITING):
            untrace()
            raise unraised.pop()
        return trace

    def untrace() -> None:
        # Python 3.12 crashes if a running frame asks for opcodes when its thread has no tracer.
        while traced:
            frame = traced.pop()
            frame.f_trace, frame.f_trace_opcodes = None, False

    def stop() -> bool:
        untrace()
        sys.settrace(previous)
        with suppress(ValueError):  # the program may have cleared them
            gc.callbacks.remove(first)
            gc.callbacks.remove(last)
        return not unraised

    # Python 3.12 reports opcodes only if some frame has asked for them already.
    never_run: Any = (each for each in traced)
    never_run.gi_frame.f_trace_opcodes = True
    gc.callbacks.insert(0, first)
    gc.callbacks.append(last)
    sys.settrace(trace)
    return stop


def _is_finalizing(frame: FrameType | None, base: FrameType | None) -> bool:
    while frame is not None and frame is not base:
        if frame.f_code.co_name == "__del__" or frame.f_globals.get("__name__") == "weakref":
            return True
        frame = frame.f_back
    return False


def _next_step(frame: FrameType, ahead: int = 0) -> str:
    code = frame.f_code.co_code
    return opname[code[min(frame.f_lasti + ahead, len(code) - 2)]]


def when_it_stops(frame: FrameType, stack: list[FrameType], action: Callable[[bool], None]) -> None:
    """Calls `action(pauses)` when a running coroutine pauses or returns, unless one is waiting to.

    `stack` has the thread's coroutine frames.
    """
    actions = _watched.actions = {f: each for f, each in _watched.actions.items() if f in stack}
    if actions.setdefault(frame, action) is not action:
        return
    if tool := _monitoring_tool():
        monitoring = sys.monitoring  # type: ignore[attr-defined, unused-ignore]
        events = monitoring.events.PY_YIELD | monitoring.events.PY_RETURN
        monitoring.set_local_events(tool, frame.f_code, events)
        return
    previous, own = sys.gettrace(), frame.f_trace

    def trace(frame: FrameType, event: str, arg: object) -> Any:
        if event == "return":
            sys.settrace(previous)
            frame.f_trace = own
            _stopped(
                frame, _next_step(frame) == "YIELD_VALUE" or _next_step(frame, 2) == "YIELD_FROM"
            )

    frame.f_trace = trace
    sys.settrace(lambda *_: None)


def _stopped(frame: FrameType, pauses: bool) -> None:
    if action := _watched.actions.pop(frame, None):
        action(pauses)


def _monitoring_tool() -> int | None:
    """From Python 3.12, one function can be watched at no cost to the others."""
    monitoring: Any = getattr(sys, "monitoring", None)
    for tool in _FREE_TOOLS if monitoring else ():
        if monitoring.get_tool(tool) is None:
            monitoring.use_tool_id(tool, __name__)
            on_yield, on_return = monitoring.events.PY_YIELD, monitoring.events.PY_RETURN
            monitoring.register_callback(
                tool, on_yield, lambda *_: _stopped(sys._getframe(1), True)
            )
            monitoring.register_callback(
                tool, on_return, lambda *_: _stopped(sys._getframe(1), False)
            )
        if monitoring.get_tool(tool) == __name__:
            return tool
    return None
