"""Frees PyCUDA's objects in their own context, wherever they are dropped.

PyCUDA switches context for that only on the thread that made the context's wrapper. On any other it
warns and leaks, and in a forked child it aborts.

Buffers and memory pools are freed at once. A stream, event or module that is dropped outside its
context is freed when the next one is made there.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError
from threadctx._libraries.pycuda.stack import MirroredStack
from threadctx._patching.patches import patch, replace, wrap
from threadctx._scope import entries

_POOLS = "DeviceMemoryPool", "PageLockedMemoryPool"
_BUFFERS = "Array", "DeviceAllocation", "HostPointer", "IPCMemoryHandle", "PooledDeviceAllocation"
_IN_A_CONTEXT = *_POOLS, *_BUFFERS, "Event", "Module", "Stream"
_HOME = "_threadctx_context"


def keep_for_ever(thing: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@patch("pycuda", "buffers, pools, streams, events and modules")
def free_in_own_context(library: Any, wrapper_of: Callable[[int], Any]) -> None:
    """They are freed in their own context, on any thread.

    `wrapper_of(handle)` is the wrapper that scopes use for a context, or None.
    """
    freeing = _Freeing(library, wrapper_of)
    for name in vars(library).keys() & _IN_A_CONTEXT:
        kind = getattr(library, name)
        replace(kind, "__del__", lambda thing: freeing.finalize(thing), is_new=True)
    # The driver can say whose device memory is. The rest must be marked as they are made.
    for name in (*_POOLS, "Event", "Stream"):
        wrap(getattr(library, name), "__init__", freeing.construct)
    for name in ("module_from_buffer", "module_from_file", "pagelocked_empty"):
        wrap(library, name, freeing.make)


class _Freeing:
    def __init__(self, library: Any, wrapper_of: Callable[[int], Any]) -> None:
        self._library, self._wrapper_of = library, wrapper_of
        self._pooled = library.PooledDeviceAllocation
        # Only its destructor frees a stream, event or module, so it waits until one is next made.
        self._waiting: dict[int, list[object]] = {}
        # Python clears modules before it drops the last objects.
        self._is_finalizing, self._keep = sys.is_finalizing, ctypes.pythonapi.Py_IncRef
        self._pointer = ctypes.py_object

    def construct(self, initialize: Any, thing: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(thing, *args, **kwargs)
        self._mark(thing)

    def make(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        made = function(*args, **kwargs)
        self._mark(getattr(made, "base", made))  # for an array, mark the memory under it
        return made

    def _mark(self, thing: Any) -> None:
        if entries.is_bound():
            wrapper = vars(thing)[_HOME] = self._library.Context.get_current()
            self._waiting.pop(hash(wrapper), None)

    def finalize(self, thing: Any) -> None:
        if self._is_finalizing() or not cuda_api.initialized_here():  # at exit, or in a fork
            self._keep(self._pointer(thing))
            return
        with suppress(ThreadCtxError, self._library.Error):  # it or its context is freed already
            wrapper = self._distant_home(thing)
            free = getattr(thing, "free", None) or getattr(thing, "stop_holding", None)
            if wrapper is None:
                # With no context to give it back in, a pool's buffer would abort the process.
                if isinstance(thing, self._pooled) and not self._library.Context.get_current():
                    self._keep(self._pointer(thing))
            elif free is not None:
                MirroredStack(self._library.Context, [wrapper], False).call(free)
            else:
                self._waiting.setdefault(hash(wrapper), []).append(thing)

    def _distant_home(self, thing: Any) -> Any:
        """The wrapper of its context, if that is known and is not current."""
        current = self._library.Context.get_current()
        if not isinstance(thing, (self._library.DeviceAllocation, self._pooled)):
            wrapper = vars(thing).get(_HOME)
            return None if hash(wrapper) == hash(current) else wrapper
        handle = cuda_api.owner_of(int(thing))
        is_current = current is not None and current.handle == handle
        return None if handle is None or is_current else self._wrapper_of(handle)
