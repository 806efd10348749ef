"""Records calls of a module as CUDA graphs, through the driver.

PyTorch's own capture would make other threads' random ops fail. See DESIGN.md.
"""

from __future__ import annotations

import contextvars
import functools
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from threadctx._driver import graphs, streams
from threadctx._libraries.torch import eager, snapshots
from threadctx._libraries.torch.arguments import TorchCall, replay_from_host
from threadctx._libraries.torch.device_module import DeviceModule
from threadctx._libraries.torch.trees import Tree
from threadctx._scope.scope import gpu_context
from threadctx._serving.backend import NotJoined
from threadctx._serving.replay.cache import NotRecorded
from threadctx._serving.replay.launcher import Launcher

_ALIGNMENT = 256

# PyTorch keeps a cuBLAS workspace for good for each stream, so streams are used again.
_spare_streams: dict[int, list[streams.Stream]] = {}


def skip_reason(device_type: str) -> str | None:
    """Why nothing can be recorded in this process, or None."""
    if device_type != "cuda":
        return "the model is on the CPU"
    if not hasattr(torch._C, "_cuda_beginAllocateCurrentThreadToPool"):
        return "it needs PyTorch 2.8 or later"
    if not snapshots.sees_tensor_headers():
        return "the guards do not fit this version of PyTorch"
    if torch.cuda.get_allocator_backend() != "native":
        return "it needs PyTorch's native allocator"
    return None


@functools.cache
def _recorder(process: int) -> ThreadPoolExecutor:
    """One thread makes all recordings, since each thread would get workspaces of its own."""
    return ThreadPoolExecutor(1, "threadctx recorder")


@contextmanager
def _allocating_in(device: int, pool: Any) -> Iterator[None]:
    """Each use must be matched by a release, after which PyTorch may free the pool.

    The public `use_mem_pool` will not do: dropping a MemPool while another is in use aborts.
    """
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device, pool)


def _take_stream(device: int) -> streams.Stream:
    if spare := _spare_streams.setdefault(device, []):
        return spare.pop()
    stream = streams.new_stream(blocking=False, for_recording=True)
    # In a pool that is never released, the workspaces stay valid even if PyTorch drops them.
    with _on(stream), _allocating_in(device, torch.cuda.graph_pool_handle()):
        square = torch.ones(16, 16, device=device, dtype=torch.float32)
        torch.addmm(square[0], square @ square, square)
    return stream


def _on(stream: streams.Stream) -> Any:
    return torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, stream.device))


class Recording:
    """With no `inputs`, it takes tensors from the CPU, and its own on the GPU are only scratch."""

    def __init__(
        self, launcher: Launcher, device: Any, size: int, inputs: list[Any], outputs: Tree
    ) -> None:
        self._launcher, self._device, self._size = launcher, device, size
        self._inputs, self._spec, self.is_on_host = inputs, outputs.spec, not inputs
        self._outputs = outputs.leaves if inputs else []
        self._has_rows = bool(outputs.leaves) and eager.has_rows(outputs.leaves, size)
        self._dtypes = [None if _numpy_dtype(leaf) else leaf.dtype for leaf in outputs.leaves]
        self.memory: list[Any] = []
        self.held: list[object] = []  # what else the graph points into

    def run(self, calls: Sequence[TorchCall]) -> list[Any]:
        if len(calls) > 1 and not self._has_rows:
            raise NotJoined(eager.NO_ROWS)
        if self.is_on_host:
            return replay_from_host(self._launcher, calls, self._spec, self._dtypes)
        with eager.settings(None, self._device, calls[0].home):
            for static, joined in zip(self._inputs, eager.join(calls, self._size, self._device)):
                static.copy_(joined)
            self._launcher.run([])
            return eager.hand_out(calls, self._spec, self._outputs, must_copy=True)


class GraphRecorder:
    """One replica's stream, and the memory that its recordings share, as they never run at once."""

    def __init__(self, device: int) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._stream: Any = None
        self._pinned: graphs.PinnedMemory | None = None
        self.size = 0  # about how many bytes it has taken

    def record(self, placed: DeviceModule, calls: Sequence[TorchCall], size: int) -> Recording:
        work = partial(
            gpu_context(self._device)(streams.relaxed), self._record, placed, calls, size
        )
        with placed.lock:
            return _recorder(os.getpid()).submit(contextvars.Context().run, work).result()

    def _record(self, placed: DeviceModule, calls: Sequence[TorchCall], size: int) -> Recording:
        device, call = self._device, calls[0]
        if self._stream is None:
            self._stream = _take_stream(device)
            weakref.finalize(self, _spare_streams[device].append, self._stream).atexit = False
        reserved = torch.cuda.memory_reserved(device)
        try:
            with eager.settings(call.autocast, placed.device, call.home):
                examples = eager.join(calls, size, placed.device)
                torch.cuda.default_stream(device).synchronize()
                with _on(self._stream), _allocating_in(device, self._pool):
                    weakref.finalize(
                        self, torch._C._cuda_releasePool, device, self._pool
                    ).atexit = False
                    try:
                        return self._capture(placed, call, size, examples)
                    finally:
                        self._stream.synchronize()
        finally:
            self.size += max(torch.cuda.memory_reserved(device) - reserved, 0)

    def _capture(
        self, placed: DeviceModule, call: TorchCall, size: int, examples: list[Any]
    ) -> Recording:
        inputs = [each.clone(memory_format=torch.contiguous_format) for each in examples]
        # Once for real: a library may set itself up for a new stream, shape or thread.
        stream, is_on_host = self._stream, call.home.type == "cpu"
        trees = [_outputs(stream, placed, call, inputs)]
        layouts, count = _layouts(trees[0]), len(inputs)
        staged = self._stage([*inputs, *trees[0].leaves] if is_on_host else [])

        def work() -> None:
            trees.clear()
            for array, tensor in zip(staged[:count], inputs):
                stream.upload(tensor.data_ptr(), array.ctypes.data, tensor.nbytes)
            trees.append(_outputs(stream, placed, call, inputs))
            if _layouts(trees[0]) != layouts:
                raise NotRecorded("it returns something else when it is recorded")
            for array, leaf in zip(staged[count:], trees[0].leaves):
                whole = leaf.contiguous()
                stream.download(array.ctypes.data, whole.data_ptr(), whole.nbytes)

        graph = graphs.Graph(stream, work)
        launcher = Launcher(graph, streams.DEFAULT_STREAM, staged[:count], staged[count:], size)
        recording = Recording(
            launcher, placed.device, size, [] if is_on_host else inputs, trees.pop()
        )
        recording.memory += graph, self
        recording.held.append(placed.snapshot)
        return recording

    def _stage(self, tensors: list[Any]) -> list[Any]:
        """An array like each tensor, in pinned memory."""
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
        *offsets, total = accumulate(sizes, initial=0)
        if self._pinned is None or self._pinned.size < total:
            last = self._pinned.size if self._pinned else 0
            self._pinned = graphs.PinnedMemory(self._stream, max(total, 2 * last))
            self.size += self._pinned.size
        return [
            np.ndarray(
                each.shape, _numpy_dtype(each) or f"i{each.element_size()}", self._pinned, at
            )
            for each, at in zip(tensors, offsets)
        ]


def _numpy_dtype(tensor: Any) -> str | None:
    try:
        return str(torch.empty(0, dtype=tensor.dtype, device="cpu").numpy().dtype)
    except TypeError:  # such as bfloat16
        return None


def _outputs(
    stream: streams.Stream, placed: DeviceModule, call: TorchCall, inputs: list[Any]
) -> Tree:
    # cuDNN adds streams of its own to a capture, which it makes in the current context.
    tree = Tree(stream.call_in_context(eager.forward, placed.module, call, inputs), True)
    if tree.oddity:
        raise NotRecorded(f"it returns a {tree.oddity}")
    if any(leaf.device != placed.device for leaf in tree.leaves):
        raise NotRecorded("it returns a tensor that is not on its GPU")
    if any(leaf.is_complex() or leaf.is_neg() for leaf in (*inputs, *tree.leaves)):
        raise NotRecorded("it takes or returns complex numbers")
    return tree


def _layouts(tree: Tree) -> tuple[Any, ...]:
    return tree.spec, *((leaf.shape, leaf.dtype) for leaf in tree.leaves)
