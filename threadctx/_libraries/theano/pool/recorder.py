"""Makes one recording of a copy's function."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, compress
from typing import Any

from threadctx._driver.graphs import Graph
from threadctx._libraries.theano import native
from threadctx._libraries.theano.graphs import Cell, all_functions, intermediate_cells
from threadctx._libraries.theano.pool import recordable
from threadctx._libraries.theano.pool.lookup import Replayable
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts
from threadctx._libraries.theano.pool.scan_loop import scans_without_copies
from threadctx._serving.replay.cache import NotRecorded

_ALIGNMENT = 256


class Recording(Replayable):
    """A graph of `work()` in a copy's context. It holds only while the cells in `state` have the
    arrays that they have now. `find_outputs()` gives those that each launch fills.
    """

    def __init__(
        self,
        contexts: ReplicaContexts,
        memory: native.RecordedMemory,
        work: Callable[[], object],
        state: list[Cell],
        inputs: Sequence[Any] = (),
        find_outputs: Callable[[], list[Any]] = list,
    ) -> None:
        self.state, self.flag = [(cell, [cell[0]]) for cell in state], memory.index_flag()
        graph = Graph(contexts.stream, partial(memory.collect, work), small_kernels_first=True)
        super().__init__(graph, contexts.weights_stream, inputs, find_outputs())
        self.memory = memory, graph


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
    import numpy as np

    arrays, buffers = list(compress(args, fed)), [cell[0] for cell in state]
    sizes = (-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays)
    *offsets, total = accumulate(sizes, initial=0)
    memory, undo, results = native.RecordedMemory(contexts.context, total), list[Any](), list[Any]()
    # Unlike the real values, so that the check of the recording shows any that were baked in.
    np.frombuffer(memory.inputs(), "uint8")[...] = 0x5A
    staged = [np.ndarray(a.shape, a.dtype, memory.inputs(), at) for a, at in zip(arrays, offsets)]

    def work() -> None:
        if recordable.checks_indexes(function):
            undo.extend((buffer, buffer.copy()) for buffer in buffers)
        unused = iter(staged)  # the rest are copied, since Theano may destroy an argument
        given = [next(unused) if is_fed else copy.copy(arg) for arg, is_fed in zip(args, fed)]
        results.extend(as_list(function, contexts.call(function, *given)))
        _store_in_place(state, buffers)

    def find_outputs() -> list[Any]:
        return _outputs(function, results, memory.downloads())

    _forget_intermediates(function)
    try:
        with scans_without_copies(function):
            recording = Recording(contexts, memory, work, state, staged, find_outputs)
    finally:
        _forget_intermediates(function)
        for cell, buffer in zip(state, buffers):
            cell[0] = buffer
    recording.undo = undo
    return recording


def as_list(function: Any, result: Any) -> list[Any]:
    if function.return_none:
        return []
    if function.output_keys is not None:
        return [result[key] for key in function.output_keys]
    return [result] if function.unpack_single else result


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


def _outputs(
    function: Any, results: list[Any], downloads: list[tuple[int, memoryview]]
) -> list[Any]:
    """Where each output is after a launch. The host's own are the same every time."""
    import numpy as np

    pinned, outputs = dict(downloads), []
    expected = 0
    for variable, result in zip(function.maker.fgraph.outputs, results):
        if recordable.is_download(variable) and result.size:
            expected += 1
            memory = pinned.get(result.ctypes.data)
            if memory is None or len(memory) != result.nbytes:
                raise NotRecorded("an output was not downloaded whole")
            outputs.append(np.ndarray(result.shape, result.dtype, memory, strides=result.strides))
        else:
            outputs.append(np.array(result))
    if len(downloads) != expected:
        raise NotRecorded("an op reads from the GPU in the middle of the call")
    return outputs
