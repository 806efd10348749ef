"""Checks a traced call's indexes before they reach the GPU, where a bad one ends the context."""

from __future__ import annotations

from array import array
from collections.abc import Iterator
from typing import Any

import torch

from threadctx._libraries.torch.ops import Op, is_plain, tensors_in
from threadctx._libraries.torch.python_calls import here

_INDEX_TYPES = (torch.int64, torch.int32)
_NO_LIMIT = 2**62


class IndexCheck:
    """It also learns which columns of the `inputs` are indexes, to check later calls on the CPU."""

    def __init__(self, inputs: list[Any]) -> None:
        # For each tensor that has an input's values: that input, and the column of each element.
        self._origins: dict[int, tuple[int, Any, Any]] = {}
        self._limits: dict[int, Any] = {}
        for at, each in enumerate(inputs):
            if each.dtype in _INDEX_TYPES and is_plain(each) and each.numel():
                columns = torch.arange((1, *each.shape)[-1], device="cpu")
                self._limits[at] = torch.full_like(columns, _NO_LIMIT)
                spread = columns.expand(each.shape).contiguous() if each.dim() else columns[0]
                self._origins[each._cdata] = at, spread, each

    def check(self, op: Op) -> None:
        for index, limit, may_be_negative in _lookups(op):
            if index.dtype not in _INDEX_TYPES or not index.numel():
                continue
            if origin := self._origins.get(index._cdata):
                limits, columns = self._limits[origin[0]], origin[1].unique()
                limits[columns] = limits[columns].clamp(max=limit)
            low, high = torch.stack(index.aminmax()).tolist()
            if high >= limit or low < -limit * may_be_negative:
                bad = high if high >= limit else low
                raise IndexError(f"The index {bad} is out of range for {limit} entries{here()}.")

    def has_input_values(self, tensor: Any) -> bool:
        return tensor._cdata in self._origins

    def follow(self, op: Op, args: Any, kwargs: Any, *, is_view: bool) -> None:
        origin = self._origins.get(op.given[0]._cdata) if op.given else None
        if origin is None or not (is_view or op.name in ("_to_copy", "clone")):
            return
        at, columns, _ = origin
        try:
            moved = [op.function(columns.contiguous(), *args[1:], **kwargs) if is_view else columns]
        except RuntimeError:
            return
        for each, spread in zip(op.made, tensors_in(moved)):
            self._origins[each._cdata] = at, spread, each

    def limits(self, earlier: list[tuple[int, bytearray]]) -> list[tuple[int, bytearray]]:
        """One for each column, or just one if they are all the same. None is above an earlier."""
        found = {at: array("q", table).tolist() for at, table in earlier}
        for at, limits in self._limits.items():
            new, old = limits.tolist(), found.get(at, [_NO_LIMIT])
            old = old if len(old) == len(new) else [min(old)] * len(new)
            new = list(map(min, old, new))
            if min(new) < _NO_LIMIT:
                found[at] = new if len(set(new) - {_NO_LIMIT}) > 1 else [min(new)]
        return [(at, bytearray(array("q", each))) for at, each in found.items()]


def _lookups(op: Op) -> Iterator[tuple[Any, int, bool]]:
    """Each tensor of indexes, with the length that it indexes, and whether it may be negative."""
    if "embedding" in op.name and op["weight"] is not None:
        yield op["indices"], len(op["weight"]), False
    elif isinstance(op["index"], torch.Tensor) and op["dim"] is not None:
        yield op["index"], (op["self"].shape or (1,))[op["dim"]], op.name == "index_fill"
    elif isinstance(op["indices"], (list, tuple)) and op["self"] is not None:
        axis = 0
        for index in op["indices"]:
            if isinstance(index, torch.Tensor):
                yield index, op["self"].shape[axis], True
            axis += index.dim() if getattr(index, "dtype", None) is torch.bool else 1
