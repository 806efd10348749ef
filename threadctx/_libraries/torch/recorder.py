"""Records calls of a module as CUDA graphs, through the driver.

PyTorch's own capture would make other threads' random ops fail. See DESIGN.md.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, zip_longest
from typing import Any

import torch

from threadctx._driver import graphs, streams
from threadctx._libraries.torch import eager, snapshots
from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.proofs import Proof
from threadctx._libraries.torch.replaying import LaneLock, Port, Recording
from threadctx._libraries.torch.trees import Tree
from threadctx._serving.replay.cache import NotRecorded, budget_on

_ALIGNMENT, _MIN_PINNED = 256, 1 << 20
_SMALL_ARENA = 24 << 20  # not worth replacing

# PyTorch keeps a cuBLAS workspace for good for each stream, so streams are used again. Each has a
# memory pool that is never released, where the workspaces stay valid even if PyTorch drops them.
_spare_streams: dict[int, list[tuple[streams.Stream, Any]]] = {}


def skip_reason(device_type: str) -> str | None:
    """Why nothing can be recorded in this process, or None."""
    if device_type != "cuda":
        return "the model is on the CPU"
    if not hasattr(torch._C, "_cuda_beginAllocateCurrentThreadToPool"):
        return "it needs PyTorch 2.8 or later"
    if not snapshots.sees_tensor_headers():
        return "the guards do not fit this version of PyTorch"
    is_caching = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
    if torch.cuda.get_allocator_backend() != "native" or not is_caching:
        return "it needs PyTorch's native caching allocator"
    return None


def make_room(device: Any, used: int, max_memory: int | None) -> int:
    """Returns the budget for recordings, which have `used` bytes so far."""
    free, total = torch.cuda.mem_get_info(device)
    counts = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (
        counts[f"{k}_bytes"]["all"]["current"] for k in ("reserved", "allocated")
    )
    room = min(free, int(total * torch.cuda.get_per_process_memory_fraction(device)) - reserved)
    if reserved - allocated - used > room // 8:
        torch.cuda.empty_cache()  # PyTorch will not do so for other threads during a recording
    budget = budget_on(device.index, 1, max_memory)
    return min(budget, (room + reserved - allocated) // 2) if max_memory is None else budget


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


def _segments(pool: Any) -> list[Any]:
    return [each for each in torch.cuda.memory_snapshot(pool) if each["segment_pool_id"] == pool]


class Arena:
    """The memory that a lane's recordings share. It can reuse only blocks that are large enough,
    so it is for recordings whose largest tensor has at most `largest` bytes.
    """

    def __init__(self) -> None:
        self.pool, self.size, self.largest = torch.cuda.graph_pool_handle(), 0, 0


class TorchRecording(Recording):
    """`memory` has the parts that it is charged for, and `held` what else the graph points into."""

    arena: Arena
    function: object
    memory: list[Any]
    held: list[Any]

    def is_current(self, function: object) -> bool:
        return self.function is function and self.arena is self.lane.arena()


class _RecordingOnGpu(TorchRecording):
    """For callers whose tensors are on a GPU. `held` starts with the graph's own."""

    def run(self, calls: Sequence[TorchCall]) -> list[list[Any]]:
        inputs, outputs, length, device = self.held[:4]
        with eager.on_default_stream(device, calls[0].home):
            for own, joined in zip(inputs, eager.join(calls, self.size, length, device)):
                own.copy_(joined)
            super().run([])
            return eager.hand_out(calls, outputs, self.size, must_copy=True)


class Lane(LaneLock):
    """A stream and its memory. `size` is the bytes of its workspaces."""

    def __init__(self, device: Any) -> None:
        self._device, self.size, self._has_run = device, 0, False
        self.arena: Callable[[], Arena | None] = lambda: None
        self._pinned: graphs.PinnedMemory | None = None
        spare = _spare_streams.setdefault(device.index, [])
        if not spare:
            stream = streams.new_stream(blocking=False, for_recording=True)
            spare.append((stream, torch.cuda.graph_pool_handle()))
        self._stream, self._workspaces = own = spare.pop()
        weakref.finalize(self, spare.append, own).atexit = False

    def start_cudnn(self) -> None:
        """Before this thread's first use of it, which makes streams in the current context.

        A recurrent layer's capture takes those in, and then their context cannot be synchronised.
        """
        with torch.cuda.stream(torch.cuda.ExternalStream(self._stream.handle, self._device)):
            self._stream.call_in_context(_run_a_recurrent_layer, self._device)
            self._stream.synchronize()

    def record(self, function: Any, call: TorchCall, proof: Proof) -> TorchRecording:
        """Hold the lane. It is made with zeros, so a check on the call's values shows any leak."""
        device, stream = self._device.index, self._stream
        arena = self.arena()
        if arena is None or (proof.largest > arena.largest and arena.size > _SMALL_ARENA):
            arena = Arena()
        torch.cuda.default_stream(device).synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.handle, device)):
            with _allocating_in(device, self._workspaces):
                square = torch.ones(16, 16, device=device, dtype=torch.float32)
                torch.addmm(square[0], square @ square, square)
            with _allocating_in(device, arena.pool):
                release = torch._C._cuda_releasePool
                weakref.finalize(arena, release, device, arena.pool).atexit = False
                try:
                    recording = self._capture(function, call, proof)
                finally:
                    stream.synchronize()
        segments = _segments(arena.pool)
        for block in (block for each in segments for block in each["blocks"]):
            if block["state"] == "inactive":
                stream.clear(block["address"], block["size"])
        stream.synchronize()
        arena.size = sum(each["total_size"] for each in segments)
        self.size = self.size or sum(each["total_size"] for each in _segments(self._workspaces))
        arena.largest, self.arena = max(arena.largest, proof.largest), weakref.ref(arena)
        recording.lane, recording.arena, recording.function = self, arena, function
        recording.memory += arena, self
        return recording

    def _capture(self, function: Any, call: TorchCall, proof: Proof) -> TorchRecording:
        stream, is_on_host = self._stream, call.home.type == "cpu"
        inputs = [torch.empty_like(each, device=self._device) for each in call.tensors()]
        outputs = [torch.empty(shape, dtype=kind, device="meta") for kind, *shape in proof.outputs]
        ports = self._ports([*inputs, *outputs] if is_on_host else [], call)
        trees, count = list[Tree](), len(inputs)

        def forward() -> Tree:
            with eager.as_its_caller(call, self._device):
                # cuDNN adds streams of its own to a capture, which it makes in the current context.
                run = eager.forward_as_recorded, function, call, inputs
                return Tree(stream.call_in_context(*run), True)

        def work() -> None:
            for port, tensor in zip(ports[:count], inputs):
                stream.upload(tensor.data_ptr(), port.address, tensor.nbytes)
            trees.append(tree := forward())
            found = [(leaf.dtype, *leaf.shape) for leaf in tree.leaves]
            if (tree.spec, found) != (proof.spec, proof.outputs):
                raise NotRecorded("it returns something else when it is recorded")
            if any(leaf.device != self._device for leaf in tree.leaves):
                raise NotRecorded("it returns a tensor that is not on its GPU")
            for port, leaf in zip(ports[count:], tree.leaves):
                whole = leaf.resolve_neg().contiguous()
                stream.download(port.address, whole.data_ptr(), whole.nbytes)

        if not self._has_run:  # a library may set itself up for a new stream
            for own, given in zip(inputs, call.tensors()):
                own.copy_(given)
            forward()
            self._has_run = True
        for own in inputs:
            own.zero_()
        graph = graphs.Graph(stream, work)
        recording = (TorchRecording if is_on_host else _RecordingOnGpu)(
            graph, streams.DEFAULT_STREAM
        )
        recording.size, recording.spec = call.rows, proof.spec
        recording.inputs, recording.outputs = ports[:count], ports[count:]
        kept = [] if is_on_host else [inputs, trees.pop().leaves, call.length, self._device]
        recording.memory, recording.held = [graph], [*kept, self._pinned, proof.read]
        trees.clear()
        return recording

    def _ports(self, tensors: list[Any], call: TorchCall) -> list[Port]:
        sizes = (-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors)
        *offsets, total = accumulate(sizes, initial=0)
        if self._pinned is None or self._pinned.size < total:
            last = self._pinned.size if self._pinned else 0
            self._pinned = graphs.PinnedMemory(self._stream, max(total, 2 * last, _MIN_PINNED))
        pads = call.layout.pads if tensors else ()
        return [
            Port(each, self._pinned.start + at, call.rows, _row_of(each, value))
            for each, at, value in zip_longest(tensors, offsets, pads)
        ]


def _run_a_recurrent_layer(device: Any) -> None:
    layer = torch.nn.GRU(8, 8, 2, device="meta").to_empty(device=device)  # it draws no numbers
    layer(torch.zeros(2, 1, 8, device=device))


def _row_of(tensor: Any, value: Any) -> bytes | None:
    if value is None:
        return None
    one = torch.full([1], value, dtype=tensor.dtype, device="cpu").view(torch.uint8)
    return bytes(one.tolist()) * int(tensor.numel() // len(tensor))
