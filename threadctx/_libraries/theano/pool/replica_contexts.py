"""The gpuarray contexts that one copy of a function uses in place of the function's own."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from threadctx._driver.streams import DEFAULT_STREAM, Stream, new_stream
from threadctx._libraries.theano import names, native
from threadctx._libraries.theano.graphs import (
    all_nodes,
    calls_cuda_directly,
    contexts,
    cuda_contexts_of,
    is_cudnn,
)
from threadctx._libraries.theano.locking import call_with
from threadctx._libraries.theano.pool.mirror import Mirror
from threadctx._scope.calls import call_bound
from threadctx._scope.scope import gpu_context
from threadctx._serving.locks import is_inside_update
from threadctx._serving.replay.launcher import wait_for


class Needs(NamedTuple):
    contexts: list[Any]  # of CUDA
    cudnn: bool
    tied: str  # the names of the ops that work only in Theano's own context


def needs_of(functions: list[Any]) -> Needs:
    nodes = [node for function in functions for node in all_nodes(function)]
    variables = [variable for node in nodes for variable in node.inputs + node.outputs]
    variables += [variable for function in functions for variable in function.maker.fgraph.inputs]
    on_cuda = cuda_contexts_of(variables)
    direct = [node.op for node in nodes if on_cuda and calls_cuda_directly(node.op)]
    tied = ", ".join(sorted({type(op).__name__ for op in direct if not is_cudnn(op)}))
    return Needs(on_cuda, bool(direct), tied)


class ReplicaContexts:
    """With `private`, new contexts and so new streams. With a `mirror`, contexts on its GPU.

    They replace the `originals`, of which there are none if the function's own will do.
    """

    def __init__(self, needs: Needs, private: bool, mirror: Mirror | None, records: bool) -> None:
        self._gpuarray: Any = sys.modules.get("pygpu.gpuarray")
        self.mirror, self._own = mirror, {}
        for original in needs.contexts:
            device = mirror.device if mirror else gpu_context(original).device
            assert device is not None
            if private:
                own = self._create(device, needs.cudnn, records)
            else:
                own = contexts()[names.name_on(device)] if mirror else original
            if len(native.streams(own.ptr)) == 1:  # several copies are about to use the GPU
                native.wait_before_reads(own.ptr)
            if own is not original:
                self._own[original] = self.context = own  # a recording has only one
        self.originals = list(self._own)
        self._original = {own: original for original, own in self._own.items()}
        # The contexts whose memory ours can read in place.
        self._readable = {mirror.context: self.context} if mirror else self._own
        self._own_streams = [Stream(s) for c in self._original for s in native.streams(c.ptr)]
        self.weights_streams = [Stream(s) for c in self._readable for s in native.streams(c.ptr)]

    def _create(self, device: int, needs_cudnn: bool, records: bool) -> Any:
        cache_path = sys.modules["theano"].config.gpuarray.cache_path or None
        context = self._gpuarray.init(
            f"cuda{device}", single_stream=True, kernel_cache_path=cache_path
        )
        with gpu_context(context):
            self.stream = new_stream(blocking=False, for_recording=records)
        native.replace_stream(context.ptr, self.stream.handle)
        if needs_cudnn:
            context.cudnn_handle = sys.modules["theano.gpuarray.dnn"]._make_handle(context)
        weakref.finalize(self, lambda: native.stop_caching_kernels(context.ptr)).atexit = False
        return context

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """During the call, Theano uses these contexts on this thread."""
        return call_with(names.replica_contexts, self._own, function, *args, **kwargs)

    def wait_for_update(self) -> None:
        if is_inside_update():
            wait_for_default_streams(self.originals)

    def wait_for_originals(self) -> None:
        for stream in self.weights_streams:
            wait_for(stream)

    def finish(self) -> None:
        for stream in self._own_streams:
            wait_for(stream)

    def _is_in(self, value: Any, table: dict[Any, Any]) -> bool:
        return bool(table) and isinstance(value, self._gpuarray.GpuArray) and value.context in table

    def is_foreign(self, value: Any) -> bool:
        return self._is_in(value, self._own)

    def adopt_constant(self, value: Any) -> Any:
        if self.mirror and self.is_foreign(value):
            value = self.mirror.constant(value)
        return self.view(value)

    def adopt_argument(self, value: Any) -> Any:
        if self.mirror and self.is_foreign(value):
            return _transfer(value, self._own[value.context])
        return self.view(value)

    def view(self, value: Any) -> Any:
        """A view, in our context, of an array that it can read. It keeps that array alive."""
        if not self._is_in(value, self._readable):
            return value
        context = self._readable[value.context]
        if not value.size:
            return self._gpuarray.empty(value.shape, value.dtype, context=context)
        if not value.ndim:  # from_gpudata crashes on these
            return self.view(value.reshape((1,))).reshape(())
        reach = [stride * (length - 1) for stride, length in zip(value.strides, value.shape)]
        before = -sum(distance for distance in reach if distance < 0)
        size = sum(map(abs, reach)) + value.itemsize
        buffer = native.wrap_memory(context.ptr, value.gpudata - before, size)
        try:
            return self._gpuarray.from_gpudata(
                buffer, before, value.dtype, value.shape, context, value.strides, base=value
            )
        finally:
            native.release_buffer(buffer)

    def give_back(self, value: Any) -> Any:
        """A result, copied into the original context if it is in ours."""
        if not self._is_in(value, self._original):
            return value
        return _transfer(value, self._original[value.context])


def _transfer(value: Any, context: Any) -> Any:
    return (value if value.flags.c_contiguous else value.copy(order="C")).transfer(context)


def wait_for_default_streams(contexts: list[Any]) -> None:
    """An update may write weights on the default stream, for which no copy's stream waits."""
    for context in contexts:
        call_bound(gpu_context(context), DEFAULT_STREAM.synchronize, (), {})
