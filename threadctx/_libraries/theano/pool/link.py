"""Ties a cell of a function's copy to the real variable's."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from threadctx._libraries.theano.graphs import Cell


class Link:
    """A cell of our own that follows a real one. `on_move()` runs before it takes a new value."""

    def __init__(
        self, real: Cell, adopt: Callable[[Any], Any], on_move: Callable[[], object] | None
    ) -> None:
        self.real, self._adopt, self._on_move = real, adopt, on_move
        self._adopted = adopt(real[0])
        self.own: Cell = [self._adopted]
        self.seen: Cell = [real[0]]

    def follow(self) -> None:
        value = self.real[0]
        if value is not self.seen[0]:
            if self._on_move:
                self._on_move()
            self.own[0] = self._adopted = self._adopt(value)
            self.seen[0] = value
        self.own[0] = self._adopted

    def fork(self) -> None:
        """Puts a copy of the value in our cell, until the next `follow()`."""
        self.own[0] = copy.deepcopy(self.own[0])
