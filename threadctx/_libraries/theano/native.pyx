"""Reaches into libgpuarray's contexts. A `pointer` is a `GpuContext.ptr`, of CUDA by default."""

cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from threadctx._driver.cuda_api cimport (
    CUcontext, CUdeviceptr, CUresult, CUstream, Driver, api, check, ensure_ready,
)

import sys

cdef extern from "gpuarray.h":
    ctypedef struct GaContext:
        char binary_id[64]
        CUcontext cuda
        CUstream stream
        CUstream copy_stream

    const char *tc_gpuarray_check(const GaContext *context, const char *binary_id)
    bint tc_gpuarray_has_leaked(const GaContext *context)
    void tc_gpuarray_share(const Driver *driver, GaContext *context)
    void tc_gpuarray_lock_opencl(GaContext *context)
    void tc_gpuarray_wait_before_reads(GaContext *context)
    void *tc_gpuarray_wrap_memory(GaContext *context, CUdeviceptr address, size_t size)
    void tc_gpuarray_release(void *buffer)
    void tc_gpuarray_stop_caching_kernels(GaContext *context)

cdef extern from "recording.h":
    ctypedef struct List:
        void **items
        size_t count

    ctypedef struct Download:
        void *host
        size_t size
        char *pinned

    ctypedef struct RecordingState "Recording":
        GaContext *context
        char *inputs
        size_t input_size, size
        List downloads
        CUresult failure

    CUresult tc_recording_prepare(RecordingState *recording, GaContext *context, size_t input_size)
    RecordingState *tc_recording_swap(RecordingState *recording)
    void tc_recording_free(RecordingState *recording)
    int *tc_gpuarray_index_flag(GaContext *context)
    void tc_gpuarray_replace_stream(GaContext *context, CUstream stream)


def lock_opencl(uintptr_t pointer):
    """For an OpenCL context."""
    tc_gpuarray_lock_opencl(<GaContext *>pointer)


def layout_fault(uintptr_t pointer, bytes binary_id):
    """What is not where we expect it, or None. The functions below need None."""
    cdef const char *fault = tc_gpuarray_check(<GaContext *>pointer, binary_id)
    return fault.decode() if fault else None


def set_binary_id(uintptr_t pointer, bytes binary_id):
    """NVRTC is given it up to the first NUL, and the cache of kernels is keyed on all of it."""
    cdef bytes padded = binary_id[:63].ljust(64, b"\0")
    memcpy((<GaContext *>pointer).binary_id, <char *>padded, 64)


def cuda_context(uintptr_t pointer):
    return <uintptr_t>(<GaContext *>pointer).cuda


def streams(uintptr_t pointer):
    """The one for kernels comes first."""
    cdef GaContext *context = <GaContext *>pointer
    return tuple(dict.fromkeys([<uintptr_t>context.stream, <uintptr_t>context.copy_stream]))


def has_leaked(uintptr_t pointer):
    return tc_gpuarray_has_leaked(<GaContext *>pointer)


def share(uintptr_t pointer):
    ensure_ready()
    tc_gpuarray_share(api, <GaContext *>pointer)


def wait_before_reads(uintptr_t pointer):
    tc_gpuarray_wait_before_reads(<GaContext *>pointer)


def wrap_memory(uintptr_t pointer, CUdeviceptr address, size_t size):
    cdef void *buffer = tc_gpuarray_wrap_memory(<GaContext *>pointer, address, size)
    if buffer == NULL:
        raise MemoryError("libgpuarray could not describe a buffer. Free some memory and retry.")
    return <uintptr_t>buffer


def release_buffer(uintptr_t buffer):
    tc_gpuarray_release(<void *>buffer)


ctypedef int (*Transfer)(object to, object source) except -1


def transfer(to, source):
    """Copies between arrays of one layout in two contexts. Only pygpu's C interface has this."""
    capsule = sys.modules["pygpu.gpuarray"].__pyx_capi__["pygpu_transfer"]
    (<Transfer>PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)))(to, source)


def stop_caching_kernels(uintptr_t pointer):
    if api.ready:  # not in a forked child
        tc_gpuarray_stop_caching_kernels(<GaContext *>pointer)


def replace_stream(uintptr_t pointer, uintptr_t stream):
    tc_gpuarray_replace_stream(<GaContext *>pointer, <CUstream>stream)


@cython.final
@cython.no_gc_clear
cdef class RecordedMemory:
    """What a graph of one call in the GpuContext `context` uses. Its views do not keep it alive."""

    cdef RecordingState state
    cdef object context

    def __init__(self, context, size_t input_size):
        cdef uintptr_t pointer = context.ptr
        self.context = context
        check(tc_recording_prepare(&self.state, <GaContext *>pointer, input_size), "cuMemAllocHost")

    def __dealloc__(self):
        if self.state.context != NULL and api.ready:  # not in a forked child
            tc_recording_free(&self.state)

    def collect(self, work):
        """Calls `work()` while the context's stream is captured. Its downloads give zeros."""
        cdef RecordingState *previous = tc_recording_swap(&self.state)
        try:
            work()
        finally:
            tc_recording_swap(previous)
        check(self.state.failure, "cuStreamEndCapture")

    @property
    def size(self):
        return self.state.size

    def inputs(self):
        return PyMemoryView_FromMemory(self.state.inputs, self.state.input_size, PyBUF_WRITE)

    def downloads(self):
        """For each, the address that the call gave, and the memory that a launch fills."""
        cdef Download *each
        found = []
        for position in range(self.state.downloads.count):
            each = <Download *>self.state.downloads.items[position]
            memory = PyMemoryView_FromMemory(each.pinned, each.size, PyBUF_WRITE)
            found.append((<uintptr_t>each.host, memory))
        return found

    def index_flag(self):
        """One int, which a kernel sets if it meets a bad index."""
        cdef int *flag = tc_gpuarray_index_flag(self.state.context)
        return PyMemoryView_FromMemory(<char *>flag, sizeof(int), PyBUF_WRITE).cast("i")
