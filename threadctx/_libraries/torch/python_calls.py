"""Watches the Python code of one call, through the thread's profile function."""

from __future__ import annotations

import random
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import torch

from threadctx._libraries.torch.pure_code import is_known_function, is_plumbing

# They give a tensor's values or memory to code that reaches no op.
_ESCAPES = frozenset(("tolist", "numpy", "data_ptr", "untyped_storage", "apply_", "map_", "map2_"))
_EXPORTS = frozenset(("_to_dlpack", "_to_dlpack_versioned", "__dlpack__"))


class PythonWatcher:
    """`code` is what ran, and `variables` the ContextVars whose callers' values it read.

    `effects` says what it did besides computing. `on_escape(tensor, how)` hears of each tensor that
    leaves PyTorch, and `on_compiled()` of compiled code, which must not be watched.
    """

    def __init__(self, on_escape: Callable[..., None], on_compiled: Callable[[], None]) -> None:
        self._on_escape, self._on_compiled = on_escape, on_compiled
        self.code: dict[CodeType, dict[str, Any]] = {}
        self.variables: list[ContextVar[Any]] = []
        self.effects: str | None = None
        self.draws: str | None = None
        self.asks_of_capture: str | None = None
        self.has_imported = False
        self._seen: set[object] = set()
        self._set: set[ContextVar[Any]] = set()

    def on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "call" and frame.f_code not in self._seen:
            self._seen.add(frame.f_code)
            self._on_new_code(frame)
        elif event == "c_call":
            self._on_compiled_call(frame, called)

    def _on_new_code(self, frame: FrameType) -> None:
        code, module = frame.f_code, _module_of(frame)
        is_compiled = module == "torch._dynamo.eval_frame" and "callback" in code.co_freevars
        if is_compiled or (module.startswith("torch._higher_order") and code.co_name != "<module>"):
            self.effects = f"it runs code that is compiled by torch.compile{here()}"
            self._on_compiled()
        elif code.co_name == "<module>":
            self.has_imported = True
        elif code.co_name in _EXPORTS:
            self._on_escape(None, code.co_name)
        elif not is_plumbing(module):
            self.code[code] = frame.f_globals

    def _on_compiled_call(self, frame: FrameType, called: Any) -> None:
        name, owner = called.__name__, called.__self__
        if isinstance(owner, torch.Tensor):
            if name in _ESCAPES:
                self._on_escape(owner, name)
        elif _module_of(frame).startswith("threadctx."):
            return
        elif type(owner) is ContextVar:
            if name != "get":
                self._set.add(owner)
            elif owner not in self._set and owner not in self.variables:
                self.variables.append(owner)
        elif name in _EXPORTS:
            self._on_escape(None, name)
        elif name == "_cuda_isCurrentStreamCapturing":
            self.asks_of_capture = f"it asks whether it is being recorded{here()}"
        elif isinstance(owner, random.Random):
            self.draws = f"it draws random numbers{here()}"
        elif (kind := (name, type(owner), called.__module__)) not in self._seen:
            self._seen.add(kind)
            if not is_known_function(called):
                self.effects = self.effects or f"it calls {called.__qualname__}{here()}"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def here() -> str:
    return _name_line(list(traceback.walk_stack(sys._getframe())))


def where_raised(error: BaseException) -> str:
    return _name_line(list(traceback.walk_tb(error.__traceback__))[::-1])


def _name_line(innermost_first: list[tuple[FrameType, int]]) -> str:
    """The model's own line, or else that of the PyTorch layer."""
    lines = []
    for frame, line in innermost_first:
        if not is_plumbing(module := _module_of(frame)):
            lines.append((module.startswith("torch."), f", at {frame.f_code.co_filename}:{line}"))
        elif lines and module == f"{__package__}.eager":
            break  # further out is the pool's caller
    return min(lines, key=lambda pair: pair[0])[1] if lines else ""
