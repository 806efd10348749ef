"""PyTorch keeps a deferred device index for each thread, which overrides the driver's context."""

from __future__ import annotations

from itertools import chain
from typing import Any

from threadctx._driver import cuda_api
from threadctx._patching.patches import patch, wrap
from threadctx._scope.adapter import NOT_STARTED, Adapter, device_name
from threadctx._scope.library_hooks import Exchange


class TorchAdapter(Adapter):
    follows_context = True

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._streams: dict[object, _OnStream] = {}

    def prepare(self) -> None:
        _capture_on_the_current_gpu(self.library.cuda)

    def as_target(self, thing: Any) -> int | str | None:
        torch = self.library
        if isinstance(thing, torch.cuda.device):
            index = thing.idx
        elif not isinstance(thing, torch.device):
            return None
        elif thing.type == "cuda":
            index = thing.index
        else:
            return "cpu" if thing.type == "cpu" else None
        if index is not None and index >= 0:
            return int(index)
        if torch.cuda.is_initialized():
            return int(torch.cuda.current_device())
        return cuda_api.get_device() or 0

    def current_device(self) -> int | None:
        cuda = self.library.cuda
        if not cuda.is_initialized():
            return None
        device = int(cuda.current_device())
        # It also says 0 on a thread that has chosen nothing.
        return device if device or cuda_api.current_context() else None

    def scope_for(self, binding: Any) -> Any:
        cuda = self.library.cuda
        # These are the two calls behind torch.cuda.device, which takes twice as long.
        if not (hasattr(cuda, "_exchange_device") and hasattr(cuda, "_maybe_exchange_device")):
            return super().scope_for(binding)
        swap, restore = cuda._exchange_device, cuda._maybe_exchange_device
        return Exchange(cuda.is_initialized, swap, restore, binding.device)

    def scope(self, device: int) -> Any:
        cuda = self.library.cuda
        return cuda.device(device) if cuda.is_initialized() else super().scope(device)

    def describe(self) -> str:
        cuda = self.library.cuda
        return device_name(cuda.current_device()) if cuda.is_initialized() else NOT_STARTED

    def gpus_holding(self, thing: Any) -> set[int] | None:
        torch = self.library
        if issubclass(type(thing), torch.Tensor):
            tensors = [thing]
        elif issubclass(type(thing), torch.nn.Module):
            tensors = list(chain(thing.parameters(), thing.buffers()))
        else:
            return None
        return {tensor.device.index for tensor in tensors if tensor.is_cuda}

    def free_cache(self) -> None:
        self.library.cuda.empty_cache()

    def current_streams(self) -> list[int]:
        cuda = self.library.cuda
        if not cuda.is_initialized():
            return []
        quickly = getattr(self.library._C, "_cuda_getCurrentRawStream", None)
        read = quickly or (lambda device: cuda.current_stream(device).cuda_stream)
        return list(map(read, range(cuda.device_count())))

    def use_stream(self, stream: Any) -> _OnStream | None:
        if stream not in self._streams and self.library.cuda.is_available():
            self._streams[stream] = _OnStream(self.library.cuda, stream)
        return self._streams.get(stream)

    def _stream_affinity(self) -> object:
        """PyTorch lends each thread a cuBLAS handle, with a workspace on each stream."""
        cuda = self.library.cuda
        return cuda.current_blas_handle() if cuda.is_available() else None


class _OnStream:
    """A reusable block on a private stream, which always returns to the default stream."""

    def __init__(self, cuda: Any, stream: Any) -> None:
        cuda.init()
        self._set, self._default = cuda.set_stream, cuda.default_stream(stream.device)
        self._own = cuda.ExternalStream(stream.handle, stream.device)

    def __enter__(self) -> None:
        self._set(self._own)

    def __exit__(self, *error: object) -> None:
        self._set(self._default)


@patch("torch", "torch.cuda.graph")
def _capture_on_the_current_gpu(cuda: Any) -> None:
    """Given no stream, it captures on the current GPU. PyTorch would use the first GPU that any
    capture was on, and give an empty graph.
    """
    streams: dict[int, Any] = {}

    def start(plain: Any, block: Any, /, *args: Any, **kwargs: Any) -> None:
        plain(block, *args, **kwargs)
        stream, device = block.capture_stream, cuda.current_device()
        if stream is block.default_capture_stream and stream.device.index != device:
            if device not in streams:
                streams[device] = cuda.Stream(device)
            block.capture_stream, block.stream_ctx = streams[device], cuda.stream(streams[device])

    wrap(cuda.graph, "__init__", start)


@patch("torch", "starting the profiler")
def notice_profiler(torch: Any, wrapper: Any) -> None:
    """A watch gives up CUPTI first."""
    wrap(torch.autograd.profiler.profile, "_prepare_trace", wrapper)
