"""One copy of a model: running its loader in the right context, and freeing it there."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable
from typing import Any, Optional, TypeVar

from threadctx._driver import cuda_api
from threadctx._driver.streams import DEFAULT_STREAM
from threadctx._errors import DeviceError, DriverError
from threadctx._follow.pausing import PausedScopes
from threadctx._loading.model_search import gpus_holding
from threadctx._scope import entries, registry
from threadctx._scope.scope import Binding, current_binding, gpu_context
from threadctx._scope.stream_scope import default_stream

_Result = TypeVar("_Result")
_STREAM_CAPTURE_UNSUPPORTED = 900

# A process, a GPU or -1, a context if not the primary, and the libraries that chose the CPU.
Place = tuple[int, int, Optional[int], object]


def place_of(binding: Binding | None) -> Place:
    if binding is None:
        return os.getpid(), -1, None, ()
    ref = binding._ref
    return os.getpid(), ref.index, None if ref.primary else ref.handle, ref.on_cpu


def _context_of(binding: Binding | None) -> int | None:
    """Its handle, if the context exists. Creates none."""
    if binding is None or binding._ref.index < 0 or not cuda_api.initialized_here():
        return None
    ref = binding._ref
    return ref.handle if not ref.primary or cuda_api.primary_is_active(ref.index) else None


def _run_in(binding: Binding | None, function: Callable[..., _Result], *args: Any) -> _Result:
    # Unlike a block, this ends quietly if the function binds its thread.
    return PausedScopes(binding or gpu_context("cpu")).call(function, *args)


class Copy:
    """A model whose GPU work has finished. With `is_placed`, its caller had chosen the GPU."""

    def __init__(
        self, loader: Callable[[], Any], binding: Binding | None, is_placed: bool, skipping: type
    ) -> None:
        with default_stream():
            model = loader()
        binding = binding or current_binding()  # the loader may have chosen one
        self._context = _context_of(binding)
        self._life = self._context and cuda_api.life_of(self._context)
        self.binding = binding if self._context or (binding and binding._ref.on_cpu) else None
        self._is_placed, self._skipping = is_placed, skipping
        self.place = place_of(binding)
        gpus = gpus_holding(model, skipping=skipping)
        if is_placed and len(gpus) == 1 and self.place[1] not in gpus:
            del model  # the error's traceback would keep it on the GPU
            raise _on_another_gpu(loader, self.place[1], *gpus)
        for used in filter(_context_of, [binding, *map(gpu_context, gpus - {self.place[1]})]):
            _run_in(used, _wait_for_gpu)
        self.models = [model]  # empty once it is freed, which other threads may see at any time

    @classmethod
    def load(cls, loader: Callable[[], Any], binding: Binding | None, *, skipping: type) -> Copy:
        """`binding` is what capture() names. The search for the model's GPU passes `skipping`."""
        _, device, _, on_cpu = place_of(binding)
        # Outside any scope, GPU 0 is only the libraries' default.
        is_placed = device > 0 or (device == 0 and entries.is_bound())
        if is_placed or _context_of(binding) or (device < 0 and on_cpu):
            return _run_in(binding, cls, loader, binding, is_placed, skipping)
        return cls(loader, binding if device >= 0 else None, False, skipping)

    def load_again(self, loader: Callable[[], Any]) -> Copy:
        return _run_in(self.binding, Copy, loader, self.binding, self._is_placed, self._skipping)

    def is_alive(self) -> bool:
        """Resetting a context frees its memory."""
        return self._context is None or cuda_api.life_of(self._context) == self._life

    def free(self, *, cache_too: bool = False) -> None:
        """In its own context, since a library may free memory in whichever one is current."""
        binding = self.binding if self.is_alive() else None
        _run_in(binding, self.models.clear)
        if cache_too:
            _run_in(binding, gc.collect)  # models often have cycles
            for library in registry.active() if binding and self._context else []:
                _run_in(binding, library.free_cache)


def _wait_for_gpu() -> None:
    streams = [DEFAULT_STREAM, *registry.current_streams()]
    if any(stream.is_capturing() for stream in streams):
        return  # a capture forbids waiting, and what it records has not been queued
    try:
        cuda_api.synchronize()
    except DriverError as error:
        if error.code != _STREAM_CAPTURE_UNSUPPORTED:
            raise
        for stream in streams:  # another thread is capturing, so wait for this one's work alone
            stream.synchronize()


def _on_another_gpu(loader: object, wanted: int, found: int) -> DeviceError:
    name = getattr(loader, "__qualname__", None) or f"{loader!r:.80}"
    return DeviceError(
        f"The loader {name} was called for cuda{wanted}, but left its model on cuda{found}. Some "
        'libraries choose GPU 0 unless told otherwise: pass device="cuda" to SentenceTransformer '
        'or pipeline, or load on the CPU and call .to("cuda"). If the model belongs on '
        f"cuda{found}, call the load_once function inside gpu_context({found})."
    )
