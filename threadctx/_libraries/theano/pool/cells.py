"""The cells of a function's copy: how they follow the real ones, and keep their addresses."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from threadctx._libraries.theano.graphs import Cell
from threadctx._libraries.theano.pool.memory import gpu_refusals
from threadctx._libraries.theano.pool.recorder import Recording
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts
from threadctx._serving.replay.cache import GraphCache
from threadctx._serving.replay.policy import Action, Purpose, Safety


class Link:
    """A cell of our own that follows a real one.

    `seen` has the real value that it follows. It is emptied for good when that is replaced.
    """

    def __init__(self, real: Cell, adopt: Callable[[Any], Any]) -> None:
        self.real, self._adopt = real, adopt
        self._adopted = adopt(real[0])
        self.own: Cell = [self._adopted]
        self.seen: Cell = [real[0]]

    def follow(self) -> None:
        if (value := self.real[0]) is not self.seen[0]:
            self.seen[0] = None
            self.own[0] = self._adopted = self._adopt(value)
            self.seen = [value]
        self.own[0] = self._adopted


class FixedState:
    """Gives a copy's state fixed addresses while it is replayed.

    A recording holds addresses, but each session has its own arrays, and an ordinary call may put a
    new array in a cell. So before a replay, a value moves into a buffer that the recordings share.
    """

    def __init__(self) -> None:
        self.cells: dict[int, Cell] = {}  # by id, those that recordings change
        self._buffers: WeakValueDictionary[tuple[int, tuple[int, ...]], Any] = WeakValueDictionary()
        self._refills = GraphCache[Recording](sys.maxsize)

    def _buffer_for(self, cell: Cell) -> Any:
        """It lasts for as long as a recording or the cell holds it."""
        return self._buffers.get((id(cell), cell[0].shape))

    def fix(self, cell: Cell, buffer: Any) -> None:
        """As `move_in`, for a buffer that has the value already."""
        cell[0] = self._buffers[id(cell), buffer.shape] = buffer

    def move_in(self, cell: Cell) -> None:
        value, buffer = cell[0], self._buffer_for(cell)
        if buffer is None:
            buffer = sys.modules["pygpu"].empty(value.shape, value.dtype, context=value.context)
        if value is not buffer:
            buffer[...] = value
            self.fix(cell, buffer)

    def move_out(self) -> None:
        """Leaves each cell with an array of its own."""
        for cell in self.cells.values():
            if cell[0] is self._buffer_for(cell):
                cell[0] = cell[0].copy()

    def refill(self, cells: list[Cell], contexts: ReplicaContexts) -> bool:
        """Replays `move_in` for the cells, if it can. Returns whether it did.

        Ordinary copies hold the GIL long enough to limit sessions.
        """
        values, buffers = [cell[0] for cell in cells], list(map(self._buffer_for, cells))
        if any(buffer is None for buffer in buffers):
            return False
        key = tuple(map(id, values + buffers))

        def copy(_: object) -> list[Any]:
            for buffer, value in zip(buffers, values):
                buffer[...] = value
            return []

        if key not in self._refills.recordings:
            action = self._refills.action_for(key, Safety.SAFE, Purpose.SERVE)
            self._refills.keep_newest(0)  # a real variable has a new array
            if action is not Action.RECORD:
                return False
            try:
                self._refills.add(key, Recording(contexts, copy, [], values + buffers))
            except gpu_refusals():
                self._refills.note_failure(key, "recording it failed")
                return False
        self._refills.recordings[key].run([])
        for cell, buffer in zip(cells, buffers):
            cell[0] = buffer
        return True
