"""Makes one recording of a copy's function."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

from threadctx._driver.graphs import Graph
from threadctx._libraries.theano import native
from threadctx._libraries.theano.graphs import Cell, all_functions, intermediate_cells
from threadctx._libraries.theano.pool import recordable
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts
from threadctx._libraries.theano.pool.results import as_list
from threadctx._libraries.theano.pool.scan_loop import scans_without_copies
from threadctx._serving.replay.cache import NotRecorded
from threadctx._serving.replay.launcher import ArrayLauncher

Results = list[tuple[Any, bool]]  # each array, and whether it is a download


class Recording(ArrayLauncher):
    """A graph of `work(inputs)` in a copy's context, where `inputs` are like `examples`.

    It holds the arrays in `keeps`. A kernel sets `flag[0]` if it meets a bad index.
    """

    state: list[tuple[Cell, Cell]]  # it fits only while both cells of each pair agree
    saved: list[tuple[Any, Any]]  # each buffer of the state, with its value before the launch

    def __init__(
        self,
        contexts: ReplicaContexts,
        work: Callable[[list[Any]], Results],
        examples: list[Any],
        keeps: list[Any],
    ) -> None:
        import numpy as np

        memory, results = native.RecordedMemory(contexts.context), Results()
        inputs = [np.ndarray(x.shape, x.dtype, memory.new_input(x.nbytes)) for x in examples]
        capture = partial(memory.collect, lambda: results.extend(work(inputs)))
        graph = Graph(contexts.stream, capture, small_kernels_first=True)
        super().__init__(graph, contexts.weights_streams[0], inputs, _outputs(results, memory))
        self.memory, self.flag, self._keeps = (memory, graph), memory.index_flag(), keeps

    def undo(self) -> None:
        self.flag[0] = 0
        for buffer, before in self.saved:
            buffer[...] = before


def record(
    function: Any,
    contexts: ReplicaContexts,
    args: Sequence[Any],
    fed: list[bool],
    state: list[Cell],
) -> Recording:
    """Each launch uploads the `args` that are `fed`, and the others are baked in.

    The cells of `state` must hold their fixed buffers.
    """
    buffers, saved = [cell[0] for cell in state], list[Any]()

    def work(inputs: list[Any]) -> Results:
        if recordable.checks_indexes(function):
            saved.extend((buffer, buffer.copy()) for buffer in buffers)
        unused = iter(inputs)  # the rest are copied, since Theano may destroy an argument
        given = [next(unused) if is_fed else copy.copy(arg) for arg, is_fed in zip(args, fed)]
        results = as_list(contexts.call(function, *given))
        _store_in_place(state, buffers)
        return list(zip(results, map(recordable.is_download, function.maker.fgraph.outputs)))

    _forget_intermediates(function)
    try:
        with scans_without_copies(function):
            recording = Recording(contexts, work, list(compress(args, fed)), buffers)
    finally:
        _forget_intermediates(function)
        for cell, buffer in zip(state, buffers):
            cell[0] = buffer
    recording.state, recording.saved = [(cell, [cell[0]]) for cell in state], saved
    return recording


def _store_in_place(state: list[Cell], buffers: list[Any]) -> None:
    overlap = sys.modules["pygpu"].gpuarray.may_share_memory
    moves = []
    for cell, buffer in zip(state, buffers):
        value = cell[0]
        if value.shape != buffer.shape:
            raise NotRecorded("it changes the shape of a variable")
        if value.size and (value.gpudata, value.strides) != (buffer.gpudata, buffer.strides):
            # One variable's new value may have been computed in another's buffer.
            moves.append(
                (buffer, value.copy() if any(overlap(value, b) for b in buffers) else value)
            )
    for buffer, value in moves:
        buffer[...] = value


def _forget_intermediates(function: Any) -> None:
    """A recording must own all that it writes to."""
    for each in all_functions(function):
        for cell in intermediate_cells(each):
            cell[0] = None


def _outputs(results: Results, memory: native.RecordedMemory) -> list[Any]:
    """Where each output is after a launch. The host's own are the same every time."""
    import numpy as np

    pinned, outputs, expected = dict(memory.downloads), [], 0
    for result, is_download in results:
        if is_download and result.size:
            expected += 1
            if len(view := pinned.get(result.ctypes.data, b"")) != result.nbytes:
                raise NotRecorded("an output was not downloaded whole")
            outputs.append(np.ndarray(result.shape, result.dtype, view, strides=result.strides))
        else:
            outputs.append(np.array(result))
    if len(memory.downloads) != expected:
        raise NotRecorded("an op reads from the GPU in the middle of the call")
    return outputs
