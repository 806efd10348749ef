"""Reaches into libgpuarray's contexts. A `pointer` is a `GpuContext.ptr`, of CUDA by default."""

cimport cython
from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy, memset

from threadctx._driver.cuda_api cimport (
    CUcontext, CUdeviceptr, CUresult, CUstream, Driver, api, check, ensure_ready,
)

import sys

cdef extern from "gpuarray.h":
    ctypedef struct GaContext:
        int flags
        void *error_buffer
        char binary_id[64]
        CUcontext cuda
        CUstream stream, copy_stream

    ctypedef struct Buffer:
        void *address
        unsigned references
        size_t size

    ctypedef enum Question:
        SPARE_BUFFER, KEEP_BUFFER, KEEP_KERNEL, UPLOAD_FROM, DOWNLOAD_TO

    ctypedef struct Recorder:
        GaContext *context
        void *owner
        void *(*ask)(void *, Question, void *, size_t) noexcept nogil

    int WAIT_BEFORE_READS
    CUresult CUDA_ERROR_OUT_OF_MEMORY
    Recorder *tc_recorder
    const char *tc_gpuarray_check(const GaContext *context, const char *binary_id)
    bint tc_gpuarray_has_leaked(const GaContext *context)
    void tc_gpuarray_share(const Driver *driver, GaContext *context)
    void tc_gpuarray_lock_opencl(GaContext *context)
    void *tc_gpuarray_wrap_memory(GaContext *context, CUdeviceptr address, size_t size)
    void tc_gpuarray_release(void *buffer)
    void tc_gpuarray_release_kernel(void *kernel)
    CUresult tc_gpuarray_alloc_pinned(GaContext *context, void **memory, size_t size)
    void tc_gpuarray_free_pinned(GaContext *context, void *memory)
    void tc_gpuarray_replace_stream(GaContext *context, CUstream stream)
    void tc_gpuarray_stop_caching_kernels(GaContext *context)

cdef size_t SLAB_SIZE = 64 << 10, ALIGNMENT = 256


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
    (<GaContext *>pointer).flags |= WAIT_BEFORE_READS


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
@cython.no_gc  # or the collector could empty its lists before they are released
cdef class RecordedMemory:
    """What a graph of one call in the GpuContext `context` uses. Its views do not keep it alive.

    A graph holds addresses. So this keeps every buffer and kernel that the call used, and gives
    each copy from or to the host a place in pinned memory. `downloads` has, for each, the address
    that the call gave and the memory that a launch fills.
    """

    cdef Recorder recorder
    cdef object context
    cdef CUresult failure
    cdef list buffers, slabs, inputs
    cdef set kernels
    cdef size_t room, room_size  # what is left of the last slab
    cdef readonly list downloads
    cdef readonly size_t size

    def __cinit__(self, context):
        self.buffers, self.kernels, self.slabs, self.inputs, self.downloads = [], set(), [], [], []
        self.recorder = Recorder(<GaContext *><uintptr_t>context.ptr, <void *>self, answer)
        self.context = context

    def __dealloc__(self):
        if self.context is not None and api.ready:  # not in a forked child
            for buffer in self.buffers:
                tc_gpuarray_release(<void *><uintptr_t>buffer)
            for kernel in self.kernels:
                tc_gpuarray_release_kernel(<void *><uintptr_t>kernel)
            for slab in self.slabs:
                tc_gpuarray_free_pinned(self.recorder.context, <void *><uintptr_t>slab)

    def collect(self, work):
        """Calls `work()` while the context's stream is captured. Its downloads give zeros."""
        global tc_recorder
        cdef Recorder *previous = tc_recorder
        tc_recorder = &self.recorder
        try:
            work()
        finally:
            tc_recorder = previous
        check(self.failure, "cuStreamEndCapture")  # an op may have ignored it

    def new_input(self, size_t size):
        """What the call uploads from here is uploaded afresh by each launch."""
        cdef char *memory = self.pin(size)
        check(self.failure, "cuMemAllocHost")
        # Unlike the real values, so that the check of the recording shows any that were baked in.
        memset(memory, 0x5A, size)
        self.inputs.append((<uintptr_t>memory, <uintptr_t>memory + size))
        return PyMemoryView_FromMemory(memory, size, PyBUF_WRITE)

    def index_flag(self):
        """One int, which a kernel sets if it meets a bad index."""
        cdef void *flag = (<Buffer *>self.recorder.context.error_buffer).address
        return PyMemoryView_FromMemory(<char *>flag, sizeof(int), PyBUF_WRITE).cast("i")

    cdef char *pin(self, size_t size) except? NULL:
        cdef void *slab
        size = (size // ALIGNMENT + 1) * ALIGNMENT
        if size > self.room_size:
            slab_size = max(size, SLAB_SIZE)
            if result := tc_gpuarray_alloc_pinned(self.recorder.context, &slab, slab_size):
                self.failure = result
                return NULL
            self.slabs.append(<uintptr_t>slab)
            self.room, self.room_size = <uintptr_t>slab, slab_size
            self.size += slab_size
        self.room += size
        self.room_size -= size
        return <char *>(self.room - size)

    cdef Buffer *spare_buffer(self, size_t size) except? NULL:
        """The graph is one chain, so a buffer that the call has finished with can serve again."""
        for each in self.buffers:
            buffer = <Buffer *><uintptr_t>each
            if buffer.references == 1 and size <= buffer.size <= 2 * size + ALIGNMENT:
                return buffer
        return NULL

    cdef Buffer *keep_buffer(self, Buffer *buffer, size_t size) except? NULL:
        if buffer != NULL:
            self.buffers.append(<uintptr_t>buffer)
        if buffer == NULL or buffer.references != 1 or buffer.size < size:  # or its layout differs
            self.failure = CUDA_ERROR_OUT_OF_MEMORY
            return NULL
        self.size += buffer.size
        return buffer


cdef void *answer(void *owner, Question question, void *subject, size_t size) noexcept with gil:
    """Compiled, so that no signal handler raises in the middle of an op."""
    cdef RecordedMemory memory = <RecordedMemory>owner
    cdef uintptr_t address = <uintptr_t>subject
    if question == SPARE_BUFFER:
        return memory.spare_buffer(size)
    if question == KEEP_BUFFER:
        return memory.keep_buffer(<Buffer *>subject, size)
    if question == KEEP_KERNEL:
        is_new = address not in memory.kernels
        memory.kernels.add(address)
        return subject if is_new else NULL
    for start, end in memory.inputs:
        if question == UPLOAD_FROM and start <= address and address + size <= end:
            return subject
    if (pinned := memory.pin(size)) == NULL:
        return NULL
    if question == UPLOAD_FROM:
        return memcpy(pinned, subject, size)
    memory.downloads.append((address, PyMemoryView_FromMemory(pinned, size, PyBUF_WRITE)))
    return pinned
