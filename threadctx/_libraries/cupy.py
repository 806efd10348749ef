"""CuPy follows the driver's context, but believes that a thread has one after a scope ends."""

from __future__ import annotations

import _thread
import ctypes
import gc
import threading
import weakref
from contextlib import suppress
from functools import cached_property
from typing import Any

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError
from threadctx._patching.patches import patch, supports
from threadctx._scope.adapter import NOT_STARTED, Adapter, device_name
from threadctx._scope.library_hooks import Flags

supports("cupy", (12,), None, "Install CuPy 13 or later.")


class CupyAdapter(Adapter):
    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._this_thread = threading.local()
        self._streams: dict[object, Any] = {}  # CuPy's object for each private stream
        self._notes: Any = None  # CuPy's own thread-local

    def scope_for(self, binding: Any) -> Any:
        return Flags(self._this_thread, self._flags, binding.device)

    def _flags(self) -> list[bool]:
        """Unless these are cleared, kernels fail with "invalid device context" after the scope."""
        if not self._find_notes():
            return []
        if not hasattr(self._notes, "tls"):
            self._notes.tls = self._note_class()
        return next((part for part in gc.get_referents(self._notes.tls) if type(part) is list), [])

    @patch("cupy", "its note that a thread has a context")
    def _find_notes(self) -> None:
        """The note is cleared when a scope leaves the thread with no context.

        Only compiled code names the thread-local that holds it. Call this with a context current.
        """
        with suppress(RuntimeError, ValueError):  # it makes the note first, whatever the pointer
            self.library.cuda.device.from_pointer(0)
        by_module = {type(getattr(each, "tls", None)).__module__: each for each in _thread_locals()}
        self._notes = by_module["cupy_backends.cuda.api.runtime"]
        self._note_class = type(self._notes.tls)

    def as_target(self, thing: Any) -> int | None:
        return int(thing.id) if isinstance(thing, self.library.cuda.Device) else None

    def describe(self) -> str:
        if not cuda_api.initialized_here():
            return NOT_STARTED
        return device_name(self.library.cuda.runtime.getDevice())

    def gpus_holding(self, thing: Any) -> set[int] | None:
        return {thing.device.id} if issubclass(type(thing), self.library.ndarray) else None

    def free_cache(self) -> None:
        self.library.get_default_memory_pool().free_all_blocks()

    @cached_property
    def _gpus(self) -> range:
        try:
            return range(self.library.cuda.runtime.getDeviceCount())
        except RuntimeError:  # there is no GPU, or the driver is too old for CuPy
            return range(0)

    def current_streams(self) -> list[int]:
        if not cuda_api.initialized_here():  # asking CuPy would start CUDA
            return []
        cuda = self.library.cuda
        try:
            return [cuda.get_current_stream(n).ptr for n in self._gpus]
        except TypeError:
            raise ThreadCtxError(
                f"Private streams need CuPy 13 or later, not {self.library.__version__}. Upgrade "
                "it, or leave private_streams off."
            ) from None

    def use_stream(self, stream: Any) -> Any:
        cuda = self.library.cuda
        if stream not in self._streams:
            self._streams[stream] = (
                cuda.Stream.from_external(stream)
                if hasattr(cuda.Stream, "from_external")
                else cuda.ExternalStream(stream.handle, stream.device)
            )
        return self._streams[stream]


def _thread_locals() -> list[Any]:
    """The plain thread-local objects that this thread has used.

    Each watches for the thread's end through a weak reference, whose callback leads back to it.
    What it watches is in the thread's dictionary, or from Python 3.13 is one object for them all.
    """
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_GetDict", ctypes.pythonapi))()
    watched = list(ctypes.cast(address, ctypes.py_object).value.values())
    probe = _thread._local()  # gevent replaces threading.local
    watched += [ref() for part in gc.get_referents(probe) if type(part) is set for ref in part]
    callbacks = [ref.__callback__ for each in watched for ref in weakref.getweakrefs(each)]
    owners = [getattr(callback, "__self__", None) for callback in callbacks]
    refs = [owner[0] if type(owner) is tuple else owner for owner in owners]
    found = [ref() for ref in refs if type(ref) is weakref.ref]
    return [each for each in found if type(each) is type(probe)]
