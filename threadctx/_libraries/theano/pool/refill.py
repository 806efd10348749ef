"""Starts a replayed session's state from the real one, with a recording of the copies."""

from __future__ import annotations

import sys
from typing import Any

from threadctx._libraries.theano import native
from threadctx._libraries.theano.graphs import Cell
from threadctx._libraries.theano.pool.fixed_state import FixedState
from threadctx._libraries.theano.pool.memory import gpu_refusals
from threadctx._libraries.theano.pool.recorder import Recording
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts
from threadctx._serving.replay.cache import GraphCache
from threadctx._serving.replay.policy import Action, Purpose, Safety


class Refill:
    """Replays the copies, since ordinary ones hold the GIL long enough to limit sessions."""

    def __init__(self, cells: list[Cell], fixed: FixedState, own_contexts: ReplicaContexts) -> None:
        self._cells, self._fixed, self._contexts = cells, fixed, own_contexts
        self._cache = GraphCache[Recording](sys.maxsize)
        self._buffers: list[Any] = []

    def play(self) -> bool:
        """Moves the cells' values into their fixed buffers, if each has one. Returns whether."""
        if (buffers := self._fixed.buffers_for(self._cells)) is None:
            return False
        values = [cell[0] for cell in self._cells]
        key = tuple(map(id, values + buffers))  # the recording keeps them all alive

        def copy() -> None:
            for buffer, value in zip(buffers, values):
                buffer[...] = value

        action = self._cache.action_for(key, Safety.SAFE, Purpose.SERVE)
        if action is not Action.REPLAY:
            self._cache.keep_newest(0)  # a real variable has a new array
        if action is Action.RECORD:
            try:
                memory = native.RecordedMemory(self._contexts.context, 0)
                self._cache.add(key, Recording(self._contexts, memory, copy, self._cells))
                self._buffers = buffers
            except gpu_refusals():
                self._cache.note_failure(key, "recording it failed")
        if recording := self._cache.recordings.get(key):
            recording.run([])
            self._fixed.put(self._cells, buffers)
        return recording is not None
