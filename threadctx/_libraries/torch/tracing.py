"""Watches one real call of a module, to learn whether it does anything but compute its result."""

from __future__ import annotations

import io
import os
import random
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_EFFECTS = frozenset(("print", "open", "input", "urandom", "now", "utcnow", "today"))
# These use ContextVars and the like for their own bookkeeping.
_TRUSTED = frozenset(("torch", "transformers", "threadctx"))


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """`effects` and `draws` say what stands in the way of joining calls or replaying them, and
    `host_copy` of replaying alone. `code` is what ran, and `read` the tensors that it did not make.
    """

    def __init__(self) -> None:
        super().__init__()
        self.effects: str | None = None
        self.draws: str | None = None
        self.host_copy: str | None = None
        self.code: dict[CodeType, dict[str, Any]] = {}
        self.read: dict[int, Any] = {}  # by storage, as are the next two
        self._made: set[int] = set()
        self._drawn: dict[int, tuple[Any, str]] = {}  # on the host, and so far unused

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    def watch(self, function: Callable[[], Any]) -> Any:
        previous = sys.getprofile()
        _push_mode(self)  # `with` would also set globals that other threads read
        sys.setprofile(self._on_event)
        try:
            return function()
        finally:
            sys.setprofile(previous)
            _pop_mode()

    def note_use(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors if self._drawn else ():
            if drawn := self._drawn.get(_storage(tensor)):
                self.draws = drawn[1]

    def _on_event(self, frame: FrameType, event: str, called: Any) -> None:
        if event == "call":
            if frame.f_code not in self.code and _is_models(frame):
                self.code[frame.f_code] = frame.f_globals
        elif event == "c_call" and _package(frame) not in _TRUSTED:
            owner = getattr(called, "__self__", None)
            if isinstance(owner, torch.Tensor):
                self.note_use([owner])  # tolist() and numpy() reach no op
            elif isinstance(owner, random.Random):
                self.draws = f"it draws random numbers{_here(frame)}"
            elif (
                owner is time
                or isinstance(owner, (io.IOBase, ContextVar))
                or called.__name__ in _EFFECTS
            ):
                self.effects = f"it calls {called.__qualname__}{_here(frame)}"

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments = op._schema.arguments if hasattr(op, "_schema") else ()
        named = dict(zip((each.name for each in arguments), args), **(kwargs or {}))
        given = list(_tensors(named.values()))
        self.note_use(() if getattr(op, "is_view", False) else given)
        if op is not torch.ops.aten.lift_fresh.default:
            self.read.update(
                {at: each for each in given if (at := _storage(each)) not in self._made}
            )
        written = [named.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
        written += [named.get("running_mean")] if named.get("training") else []
        if any(_storage(each) in self.read for each in _tensors(written)):
            self.effects = f"it changes a tensor that outlives the call{_here(sys._getframe())}"
        result = op(*args, **(kwargs or {}))
        made = list(_tensors([result]))
        self._made.update(at for at in map(_storage, made) if at not in self.read)
        if named.get("non_blocking") and len({each.device for each in given + made}) > 1:
            self.host_copy = f"it copies between devices{_here(sys._getframe())}"
        if _is_random(op, named):
            reason = f"it draws random numbers{_here(sys._getframe())}"
            if all(each.is_cpu for each in made):  # some models draw, and use that only in training
                self._drawn.update({_storage(each): (each, reason) for each in made})
            else:
                self.draws = reason
        return result


def _is_random(op: Any, named: dict[str, Any]) -> bool:
    """Attention and recurrent ops have the tag whether their dropout is on or not."""
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    defaults = {each.name: each.default_value for each in op._schema.arguments}
    switches = defaults.keys() & {"dropout_p", "dropout", "train", "training"}
    return all(named.get(name, defaults[name]) not in (0, False) for name in switches)


def _tensors(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


def _storage(tensor: Any) -> int:
    return int(torch._C._storage_id(tensor) if torch._C._has_storage(tensor) else tensor._cdata)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_models(frame: FrameType) -> bool:
    """Whether its code may belong to a model, and not to what runs one."""
    file, package = frame.f_code.co_filename, _package(frame)
    if file.startswith("<frozen") or (
        file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    ):
        return False
    if package == "torch":
        return str(frame.f_globals["__name__"]).startswith(("torch.nn.", "torch.backends.mha"))
    return package not in ("threadctx", "numpy")


def _here(frame: FrameType) -> str:
    return _name_line(list(traceback.walk_stack(frame)))


def where_raised(error: BaseException) -> str:
    return _name_line(list(traceback.walk_tb(error.__traceback__))[::-1])


def _name_line(innermost_first: list[tuple[FrameType, int]]) -> str:
    """The model's own line, or else that of the PyTorch layer."""
    lines = []
    for frame, line in innermost_first:
        if _is_models(frame):
            lines.append((_package(frame) == "torch", f", at {frame.f_code.co_filename}:{line}"))
        elif lines and frame.f_globals.get("__name__") == f"{__package__}.eager":
            break  # further out is the pool's caller
    return min(lines, key=lambda pair: pair[0])[1] if lines else ""
