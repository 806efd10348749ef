"""One set of a pool's variables on another GPU, kept up to date with the real ones."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from typing import Any

from threadctx._driver.streams import Stream
from threadctx._libraries.theano import native
from threadctx._libraries.theano.graphs import Cell
from threadctx._libraries.theano.pool.memory import naming_a_full_gpu
from threadctx._serving.locks import AccessSet, ChangeTracker, call_with_access


class Mirror:
    """Holds a copy, on GPU `device`, of each of the `cells` whose value is in the context `source`.

    Make it, and use it, under a lock that reads them.
    """

    def __init__(self, device: int, source: Any, cells: Iterable[Cell]) -> None:
        self._gpuarray = sys.modules["pygpu"].gpuarray
        self.device = device
        # With no cache, memory goes back to the driver as soon as an array is dropped.
        self.context = self._gpuarray.init(f"cuda{device}", single_stream=True, max_cache_size=0)
        self._real = [cell for cell in cells if getattr(cell[0], "context", None) == source]
        self._own: dict[int, Cell] = {id(cell): [None] for cell in self._real}
        self._constants: dict[int, tuple[Any, Any]] = {}
        self._dirty = ChangeTracker(self._real)
        self._one_at_a_time = AccessSet(exclusive=True)
        weakref.finalize(self, self._dirty.close)
        for cell in self._real:
            self._refresh(cell)

    def cell_for(self, real: Cell) -> Cell:
        return self._own.get(id(real), real)

    def constant(self, value: Any) -> Any:
        """The one copy of an array that never changes."""
        if id(value) not in self._constants:
            self._constants[id(value)] = value, self.copy_of(value)
        return self._constants[id(value)][1]

    def catch_up(self) -> None:
        if self._dirty.any:
            call_with_access(self._one_at_a_time, self._dirty.catch_up, self._refresh)

    def _refresh(self, real: Cell) -> None:
        own = self._own[id(real)]
        own[0] = self.copy_of(real[0], own[0])

    def copy_of(self, value: Any, old: Any = None) -> Any:
        """In `old`, if that has the same layout."""
        if not value.flags.c_contiguous and not value.flags.f_contiguous:
            value = value.copy(order="C")
        order = "C" if value.flags.c_contiguous else "F"
        copy = old
        if old is None or (old.shape, old.strides) != (value.shape, value.strides):
            with naming_a_full_gpu(self.device):
                copy = self._gpuarray.empty(value.shape, value.dtype, order, context=self.context)
        if value.size:
            native.transfer(copy, value)
        for stream in native.streams(self.context.ptr):
            Stream(stream).synchronize()
        return copy
