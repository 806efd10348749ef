"""The code that is known to compute its result from its arguments, and to do nothing else."""

from __future__ import annotations

import functools
import types
from typing import Any

# Their Python code keeps nothing of a model's. What it calls is still watched.
_PYTHON = frozenset(
    """
    _collections_abc _weakrefset abc collections contextlib copy copyreg dataclasses enum functools
    importlib inspect logging numbers numpy operator packaging re threadctx threading types typing
    typing_extensions warnings weakref
    """.split()  # noqa: SIM905
)
# Their compiled functions and classes, other than those in _EFFECTS.
_COMPILED = frozenset(
    """
    _abc _bisect _collections _contextvars _functools _heapq _operator _sre _thread _typing
    _warnings _weakref builtins cmath collections functools itertools math ml_dtypes numpy operator
    re sys torch types typing weakref
    """.split()  # noqa: SIM905
)
_EFFECTS = frozenset(
    """
    breakpoint eval exec globals input open print start_new_thread start_joinable_thread
    fromfile tofile manual_seed seed set_state _cuda_synchronize
    """.split()  # noqa: SIM905
)
HEAP_TYPE = 1 << 9
_COMPILED_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def is_trusted(module: object) -> bool:
    """Whether what it caches, or keeps for each thread, is its own bookkeeping."""
    return _package(module) in _PYTHON or _package(module) in ("torch", "transformers")


def is_plumbing(module: object) -> bool:
    """Whether its code only runs a model, and so needs no guards."""
    if _package(module) == "torch":
        return not str(module).startswith(("torch.nn.", "torch.backends.mha"))
    return _package(module) in _PYTHON


def is_known_function(function: Any) -> bool:
    """For anything but a compiled function, the answer lies in what it calls."""
    if type(function) is not types.BuiltinFunctionType:
        return True
    name, owner, module = function.__name__, function.__self__, function.__module__
    if module is None:
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        home = next((base for base in bases if name in vars(base) and _is_compiled(base)), object)
        return name not in _EFFECTS and is_known_type(home)
    return name not in _EFFECTS and _is_known_module(module)


@functools.lru_cache(4096)
def is_known_type(kind: Any) -> bool:
    """Whether its instances have no state but what the guards can read."""
    base = next(filter(_is_compiled, kind.__mro__))
    if base.__module__ == "pybind11_builtins":
        base = kind.__mro__[kind.__mro__.index(base) - 1]
    # An extension's class that names no module also says "builtins".
    is_foreign = base.__module__ == "builtins" and base.__flags__ & HEAP_TYPE
    return not is_foreign and _is_known_module(base.__module__)


def _is_known_module(module: str) -> bool:
    return _package(module) in _COMPILED and not module.startswith("numpy.random")


def _is_compiled(kind: type) -> bool:
    own = (each for each in vars(kind).values() if isinstance(each, _COMPILED_MEMBERS))
    if not kind.__flags__ & HEAP_TYPE or any(each.__objclass__ is kind for each in own):
        return True
    return getattr(vars(kind).get("__new__"), "__self__", None) is kind
