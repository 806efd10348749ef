"""The items that callers give to a function of a list, and the results that they get back."""

from __future__ import annotations

import copy
import ctypes
import operator
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any, TypeVar

_Result = TypeVar("_Result")

PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_DEEPEST = 6


def key_for(options: dict[str, Any]) -> Hashable | None:
    """Equal for calls whose options are equal numbers or text."""
    if not options:
        return ()
    return repr(sorted(options.items())) if PLAIN.issuperset(map(type, options.values())) else None


def call_or_restore(function: Callable[[list[Any]], _Result], items: list[Any]) -> _Result:
    """If a batch fails, its items are put back as they were, since each will run again."""
    if len(items) == 1 or PLAIN.issuperset(map(type, items)):
        return function(items)
    undos = [undo for item in items for undo in _undos(item, 0)]
    try:
        return function(items)
    except BaseException:
        for undo in undos:
            undo()
        raise


def _undos(value: Any, depth: int) -> Iterator[Callable[[], object]]:
    """It enters the item itself and dataclasses, but no other object, which others may share."""
    parts: Any = ()
    if type(value) in PLAIN or depth > _DEEPEST:
        return
    if isinstance(value, dict):
        yield partial(_refill, value, parts := dict(value))
        parts = parts.values()
    elif isinstance(value, (list, bytearray)):
        yield partial(operator.setitem, value, slice(None), parts := value[:])
    elif isinstance(value, set):
        yield partial(_refill, value, set(value))
    elif isinstance(value, tuple):
        parts = value
    elif hasattr(value, "dtype"):
        if getattr(value, "is_cpu", False) and value.is_contiguous():  # an op gives up the GIL
            address, size = value.data_ptr(), value.nbytes
            yield partial(_put_back, value, address, ctypes.string_at(address, size))
        elif hasattr(value, "copy_"):
            yield partial(value.detach().copy_, value.detach().clone())
        elif getattr(getattr(value, "flags", None), "writeable", hasattr(value, "fill")):
            yield partial(operator.setitem, value, ..., copy.copy(value))
    elif hasattr(value, "__dict__") and not callable(value):
        parts = [vars(value)] if depth == 0 or hasattr(value, "__dataclass_fields__") else ()
    if not PLAIN.issuperset(map(type, parts)):
        for part in parts:
            yield from _undos(part, depth + 1)


def _put_back(tensor: Any, address: int, data: bytes) -> None:
    if (tensor.data_ptr(), tensor.nbytes) == (address, len(data)):
        ctypes.memmove(address, data, len(data))


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    container.update(contents)


def owned(result: Any) -> Any:
    """An array may be a view of the whole batch, or of a buffer that the replica uses again."""
    kind = type(result)
    if kind is dict:
        return {name: owned(value) for name, value in result.items()}
    if kind is tuple or (kind is list and result and type(result[0]) not in PLAIN):
        return kind(map(owned, result))
    if hasattr(result, "dtype") and (clone := getattr(kind, "clone", getattr(kind, "copy", None))):
        return clone(result)
    return result
