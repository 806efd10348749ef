"""Gives a copy's state fixed addresses while it is replayed.

A recording holds addresses, but each session has its own arrays, and an ordinary call may put a new
array in a cell. So before a replay, a value moves into a buffer that the recordings share.
"""

from __future__ import annotations

import sys
from typing import Any
from weakref import WeakValueDictionary

from threadctx._libraries.theano.graphs import Cell


class FixedState:
    def __init__(self) -> None:
        self._buffers: WeakValueDictionary[tuple[int, tuple[int, ...]], Any] = WeakValueDictionary()
        self._cells: dict[int, Cell] = {}

    def buffers_for(self, cells: list[Cell]) -> list[Any] | None:
        """None unless each of them has one for its present shape."""
        try:
            return [self._buffers[id(cell), cell[0].shape] for cell in cells]
        except KeyError:
            return None

    def put(self, cells: list[Cell], buffers: list[Any]) -> None:
        """As `move_in`, for buffers that have the values already."""
        for cell, buffer in zip(cells, buffers):
            self._buffers[id(cell), buffer.shape], self._cells[id(cell)] = buffer, cell
            cell[0] = buffer

    def move_in(self, cell: Cell) -> Any:
        """Returns the buffer. It lasts for as long as a recording or the cell holds it."""
        value = cell[0]
        buffer = self._buffers.get((id(cell), value.shape))
        if buffer is None:
            buffer = sys.modules["pygpu"].empty(value.shape, value.dtype, context=value.context)
            self._buffers[id(cell), value.shape] = buffer
        if value is not buffer:
            self._cells[id(cell)] = cell
            buffer[...] = value
            cell[0] = buffer
        return buffer

    def move_out(self) -> None:
        """Leaves each cell with an array of its own."""
        for key, cell in list(self._cells.items()):
            if id(cell[0]) == id(self._buffers.get((key, cell[0].shape))):
                cell[0] = cell[0].copy()
            del self._cells[key]
