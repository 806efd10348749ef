"""Gives each copy of a function its own random streams, which follow the real ones' seeds."""

from __future__ import annotations

import weakref
import zlib
from itertools import count
from typing import Any

from threadctx._libraries.theano.graphs import Cell
from threadctx._serving.locks import ChangeTracker

_MRG_MODULUS = 2147462579  # the smaller of MRG31k3p's two

_copies_made = count()


class RandomCells:
    """The random states of one copy. Streams that are equal in the function stay equal in it."""

    def __init__(self, real: list[Cell]) -> None:
        self.own: dict[int, Cell] = {id(cell): [None] for cell in real}
        self._types: dict[int, Any] = {}
        self._number = next(_copies_made)
        self.reseeded = ChangeTracker(real)  # set_value marks a stream, and a draw does not
        weakref.finalize(self, self.reseeded.close)

    def cell_for(self, kind: Any, real: Cell) -> Cell:
        if id(real) not in self._types:
            self._types[id(real)] = kind
            self._seed(real)
        return self.own[id(real)]

    def follow_seeds(self) -> None:
        self.reseeded.catch_up(self._seed)

    def _seed(self, real: Cell) -> None:
        state = independent_state(real[0], self._number)
        self.own[id(real)][0] = self._types[id(real)].filter(state)


def independent_state(state: Any, number: int) -> Any:
    """A new state, on the host, which depends on nothing but the arguments."""
    import numpy as np

    is_numpy = isinstance(state, np.random.RandomState)
    origin = np.asarray(state.get_state()[1] if is_numpy else state)
    generator = np.random.RandomState([zlib.crc32(origin.tobytes()), number])
    if is_numpy:
        return generator
    # Random points on a cycle of 2**185 states do not meet.
    return generator.randint(1, _MRG_MODULUS, origin.shape).astype(origin.dtype)
