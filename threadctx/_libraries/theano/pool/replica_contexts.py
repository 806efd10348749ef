"""The gpuarray contexts that one copy of a function uses in place of the function's own."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from threadctx._driver.streams import DEFAULT_STREAM, Stream, new_stream
from threadctx._libraries.theano import names, native
from threadctx._libraries.theano.graphs import contexts
from threadctx._libraries.theano.locking import call_with
from threadctx._libraries.theano.pool.mirror import Mirror
from threadctx._scope.calls import call_bound
from threadctx._scope.scope import gpu_context
from threadctx._serving.replay.launcher import wait_for


class ReplicaContexts:
    """With `private`, new contexts and so new streams. With a `mirror`, contexts on its GPU."""

    def __init__(
        self,
        originals: list[Any],
        private: bool,
        mirror: Mirror | None,
        needs_cudnn: bool,
        records: bool,
    ) -> None:
        self._gpuarray = sys.modules["pygpu"].gpuarray
        self.mirror, self._needs_cudnn, self._records = mirror, needs_cudnn, records
        self.originals, self._own = originals, {}
        self.stream = DEFAULT_STREAM  # of the last private context
        for original in originals:
            device = mirror.device if mirror else gpu_context(original).device
            assert device is not None
            self._own[original] = self._create(device) if private else _shared_context(device)
        self._original = {own: original for original, own in self._own.items()}
        # The contexts whose memory ours can read in place.
        self._readable = {mirror.context: self._own[originals[0]]} if mirror else self._own
        self._own_streams = [Stream(s) for c in self._original for s in native.streams(c.ptr)]
        self._readable_streams = [Stream(s) for c in self._readable for s in native.streams(c.ptr)]
        # For a recording, which has one of each.
        self.context, self.weights_stream = self._own[originals[0]], self._readable_streams[0]

    def _create(self, device: int) -> Any:
        cache_path = sys.modules["theano"].config.gpuarray.cache_path or None
        context = self._gpuarray.init(
            f"cuda{device}", single_stream=True, kernel_cache_path=cache_path
        )
        with gpu_context(context):
            self.stream = new_stream(blocking=False, for_recording=self._records)
        native.replace_stream(context.ptr, self.stream.handle)
        native.wait_before_reads(context.ptr)
        if self._needs_cudnn:
            context.cudnn_handle = sys.modules["theano.gpuarray.dnn"]._make_handle(context)
        weakref.finalize(self, lambda: native.stop_caching_kernels(context.ptr)).atexit = False
        return context

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """During the call, Theano uses these contexts on this thread."""
        return call_with(names.replica_contexts, self._own, function, *args, **kwargs)

    def wait_for_originals(self) -> None:
        for stream in self._readable_streams:
            wait_for(stream)

    def finish(self) -> None:
        for stream in self._own_streams:
            wait_for(stream)

    def is_foreign(self, value: Any) -> bool:
        return isinstance(value, self._gpuarray.GpuArray) and value.context in self._own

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
        if not isinstance(value, self._gpuarray.GpuArray) or value.context not in self._readable:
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
        if not isinstance(value, self._gpuarray.GpuArray) or value.context not in self._original:
            return value
        return _transfer(value, self._original[value.context])


def _transfer(value: Any, context: Any) -> Any:
    return (value if value.flags.c_contiguous else value.copy(order="C")).transfer(context)


def _shared_context(device: int) -> Any:
    context = contexts()[names.name_on(device)]
    share_stream(context)
    return context


def share_stream(context: Any) -> None:
    """Several copies are about to use this context at once."""
    if len(native.streams(context.ptr)) == 1:
        native.wait_before_reads(context.ptr)


def wait_for_default_streams(contexts: list[Any]) -> None:
    """An update may write weights on the default stream, for which no copy's stream waits."""
    for context in contexts:
        call_bound(gpu_context(context), DEFAULT_STREAM.synchronize, (), {})
