"""Shares every context of pygpu between threads, now and as more are created."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano import cuda_libraries, native
from threadctx._libraries.theano.graphs import contexts, is_cuda
from threadctx._patching.patches import patch, replace, require_supported, wrap
from threadctx._scope.adapter import device_name
from threadctx._scope.calls import call_bound
from threadctx._scope.contexts import ContextRef, for_context
from threadctx._scope.scope import gpu_context

_ABI = (3, 0)
_SCHEDULES = {"single": 1, "multi": 4}  # CU_CTX_SCHED_SPIN, CU_CTX_SCHED_BLOCKING_SYNC

_all_shared = False
leaked_handles: set[int] = set()  # the CUDA contexts that libgpuarray left on some thread's stack


def ref_for(context: Any) -> ContextRef:
    if "_threadctx_ref" not in vars(context):
        context._threadctx_ref = (
            for_context(_checked_handle(context), context) if is_cuda(context) else ContextRef()
        )
    ref: ContextRef = context._threadctx_ref
    return ref


def describe(context: Any) -> str:
    if not is_cuda(context):
        return f"OpenCL ({context.devname})"
    if native.layout_fault(context.ptr, context.bin_id):
        return str(context.devname)
    return device_name(for_context(native.cuda_context(context.ptr)).index)


def share_all() -> None:
    global _all_shared
    if _all_shared:
        return
    pygpu = sys.modules["pygpu"]
    _share_new_contexts()
    # pygpu lists no contexts. Look where one that has leaked onto this thread's stack would be.
    spaces = [names for f, _ in traceback.walk_stack(None) for names in (f.f_locals, f.f_globals)]
    found = [*contexts().values(), pygpu.get_default_context()]
    found += [each for names in spaces for each in list(names.values())]
    known = [each for each in found if type(each) is pygpu.gpuarray.GpuContext]
    # First, since sharing one context makes the next operation of any other hide its leak.
    leaked = [each for each in known if each.ptr and is_cuda(each) and native.has_leaked(each.ptr)]
    for context in known:
        share(context)
    leaked_handles.update(map(_checked_handle, leaked))
    if not any(map(is_cuda, known)):
        _share_earlier_contexts()
    _bind_direct_calls()
    _all_shared = True


def _share_earlier_contexts() -> None:
    """Once one context is shared, each of the others is on its next use."""
    gpuarray = sys.modules["pygpu"].gpuarray
    numbers = [row[0] for row in cuda_api.query_devices()] if cuda_api.initialized_here() else []
    for number in filter(cuda_api.primary_is_active, numbers):  # as pygpu's GPUs are
        with suppress(gpuarray.GpuArrayException):
            gpuarray.init(f"cuda{number}")
            return


def _checked_handle(context: Any) -> int:
    pygpu = sys.modules["pygpu"]
    require_supported("pygpu")
    fault: str | None = "its libgpuarray is another version's"
    if pygpu.gpuarray.abi_version() == _ABI:
        fault = native.layout_fault(context.ptr, context.bin_id)
    if fault:
        raise ThreadCtxError(
            f"threadctx cannot share a context of pygpu {pygpu.__version__} between threads: "
            f"{fault}. Install pygpu and libgpuarray 0.7.6 from conda-forge."
        )
    return native.cuda_context(context.ptr)


@patch("pygpu", "GpuContext's operations", essential=True)
def share(context: Any) -> None:
    """On CUDA each makes its context current, on any thread. On OpenCL they run one at a time."""
    if context.ptr and is_cuda(context):
        handle = _checked_handle(context)
        if native.has_leaked(context.ptr):
            leaked_handles.add(handle)
        native.share(context.ptr)
        if context.bin_id.startswith(b"compute_1"):
            # libgpuarray has cut a capability of 10 or more to two digits. The driver translates
            # PTX for 9.0 to any later GPU. The name keeps GPUs apart in the cache of kernels.
            native.set_binary_id(context.ptr, b"compute_90\0" + context.devname.encode())
    elif context.ptr and sys.modules["pygpu"].gpuarray.abi_version() == _ABI:
        native.lock_opencl(context.ptr)


@patch("pygpu", "init", essential=True)
def _share_new_contexts() -> None:
    """Each new context is shared between threads, and finds NVIDIA's pip packages."""

    def init(create: Any, dev: Any, sched: str = "default", *args: Any, **kwargs: Any) -> Any:
        name = dev.decode() if isinstance(dev, bytes) else str(dev)
        if name.startswith("cuda"):
            cuda_libraries.load_all()
        if sched in _SCHEDULES and name.startswith("cuda"):
            # libgpuarray refuses a context that is active, as ours are, with other flags.
            cuda_api.set_primary_schedule(int(name[4:] or 0), _SCHEDULES[sched])
        context = create(dev, sched, *args, **kwargs)
        share(context)
        return context

    wrap(sys.modules["pygpu"].gpuarray, "init", init)


@patch("pygpu", "with context, and IPC handles", essential=True)
def _bind_direct_calls() -> None:
    """`with context:` means `with gpu_context(context):`, and IPC calls run in their context.

    They relied on libgpuarray's own push, which sharing turns off.
    """
    gpuarray = sys.modules["pygpu"].gpuarray

    def enter(original: Any, context: Any) -> Any:
        if not is_cuda(context):
            return original(context)
        vars(context).setdefault("_threadctx_block", gpu_context(context)).__enter__()
        return context

    def leave(context: Any, *error: Any) -> None:
        context._threadctx_block.__exit__(*error)

    def call(context_of: Callable[[Any], Any], function: Any, first: Any, *args: Any) -> Any:
        return call_bound(gpu_context(context_of(first)), function, (first, *args), {})

    wrap(gpuarray.GpuContext, "__enter__", enter)
    replace(gpuarray.GpuContext, "__exit__", leave)
    wrap(gpuarray.GpuArray, "get_ipc_handle", partial(call, lambda array: array.context))
    wrap(gpuarray, "open_ipc_handle", partial(call, lambda context: context))
