"""CUDA streams.

No call here disturbs a graph capture. They leave alone a stream that is being captured, and run in
the relaxed mode, without which a query on any thread invalidates a capture in the global mode.
"""

cimport cython
from libc.stdint cimport uintptr_t
from libc.string cimport memset

from threadctx._driver.cuda_api cimport (
    CU_EVENT_DISABLE_TIMING, CU_STREAM_CAPTURE_MODE_RELAXED, CU_STREAM_NON_BLOCKING,
    CUDA_ERROR_NOT_READY, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, CUDA_SUCCESS, CUevent, CUresult,
    check, ensure_ready, get_current, life_of, pop_anyhow, push_if_alive, retain_primary,
)

from threadctx._driver import cuda_api

cdef enum:
    RESOURCE_MULTIPROCESSORS = 1
    GREEN_DEFAULT_STREAM = 1

cdef dict green_contexts = {}  # a context and its life -> a green context's handle, or 0


@cython.final
@cython.no_gc
cdef class Stream:
    """A CUDA stream: `.handle` is the CUstream and `.device` its GPU's number."""

    def __init__(self, uintptr_t handle):
        self.stream = <CUstream>handle

    @property
    def handle(self):
        return <uintptr_t>self.stream

    def __cuda_stream__(self):
        return 0, self.handle

    def __repr__(self):
        return f"<Stream {self.handle:#x} on cuda{self.device}>"

    cpdef bint is_alive(self):
        """Resetting a context destroys its streams."""
        return life_of(<uintptr_t>self.context) == self.life

    def takes_work(self):
        return self.is_alive() and not is_capturing(self.stream)

    def is_capturing(self):
        return is_capturing(self.stream)

    def is_green(self):
        """Whether it belongs to a green context, which is a share of the primary one."""
        cdef void *green = NULL
        if api.cuStreamGetGreenCtx != NULL:
            api.cuStreamGetGreenCtx(self.stream, &green)
        return green != NULL

    def call_in_context(self, function, /, *args):
        """Calls with the stream's own context current, which may be a green one."""
        check(push_if_alive(self.green if self.green else self.context), "cuCtxPushCurrent")
        try:
            return function(*args)
        finally:
            pop_anyhow()

    def upload(self, uintptr_t device, uintptr_t host, size_t size):
        if size:
            check(api.cuMemcpyHtoDAsync(device, <void *>host, size, self.stream), "cuMemcpyAsync")

    def download(self, uintptr_t host, uintptr_t device, size_t size):
        if size:
            check(api.cuMemcpyDtoHAsync(<void *>host, device, size, self.stream), "cuMemcpyAsync")

    def clear(self, uintptr_t device, size_t size):
        check(api.cuMemsetD8Async(device, 0, size, self.stream), "cuMemsetD8Async")

    cdef CUresult query(self) noexcept nogil:
        mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
        cdef CUresult result = api.cuStreamQuery(self.stream)
        exchange_mode(mode)
        return result

    cdef CUresult wait(self) noexcept nogil:
        mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
        cdef CUresult result = api.cuStreamSynchronize(self.stream)
        exchange_mode(mode)
        return result

    def synchronize(self):
        """Waits without the GIL, unless the stream is idle already."""
        ensure_ready()
        cdef CUresult result = self.query()
        if result == CUDA_ERROR_NOT_READY:
            with nogil:
                result = self.wait()
        check(result, "cuStreamSynchronize")

    def follow_default(self):
        """Makes it wait for what the default stream has queued, without using that stream."""
        if self.is_green():
            order(self.stream, NULL, self.stream, CU_EVENT_DISABLE_TIMING)
        else:  # any real work on a blocking stream does that, and a timed event is the least
            order(self.stream, self.stream, self.stream, 0)

    def join_default(self):
        """Makes the default stream, and so every private one, wait for what this has queued.

        For the default stream itself, that means the work of every blocking stream.
        """
        if is_capturing(self.stream) or self.query() != CUDA_ERROR_NOT_READY:
            return
        if not order(self.stream, self.stream, NULL, CU_EVENT_DISABLE_TIMING) and self.stream:
            self.synchronize()  # another stream's capture forbids using the default one


DEFAULT_STREAM = Stream(0)


def new_stream(*, bint blocking, bint for_recording=False):
    """In the current context. The driver orders a `blocking` one against the default stream.

    While a stream is captured, synchronising its context fails on every thread. So one that is
    `for_recording` belongs to a green context that has the whole GPU, if the driver can make one.
    """
    cdef Stream made = Stream(0)
    cdef CUresult result
    ensure_ready()
    get_current(&made.context)
    made.device, made.life = cuda_api.get_device(), life_of(<uintptr_t>made.context)
    key = <uintptr_t>made.context, made.life
    if for_recording and key not in green_contexts:
        green_contexts[key] = relaxed(new_green_context, key[0], made.device)
    cdef void *green = <void *><uintptr_t>(green_contexts[key] if for_recording else 0)
    with nogil:
        mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
        if green == NULL:
            result = api.cuStreamCreate(&made.stream, 0 if blocking else CU_STREAM_NON_BLOCKING)
        else:
            result = api.cuCtxFromGreenCtx(&made.green, green) or api.cuGreenCtxStreamCreate(
                &made.stream, green, CU_STREAM_NON_BLOCKING, 0)
        exchange_mode(mode)
    check(result, "cuStreamCreate")
    return made


def new_green_context(uintptr_t context, int device):
    cdef unsigned long long resource[128]
    cdef void *description
    cdef void *green = NULL
    if not api.has_green_contexts or not cuda_api.primary_is_active(device):
        return 0
    memset(resource, 0, sizeof(resource))
    has_failed = (
        <uintptr_t>retain_primary(device) != context
        or api.cuDeviceGetDevResource(device, resource, RESOURCE_MULTIPROCESSORS)
        or api.cuDevResourceGenerateDesc(&description, resource, 1)
        or api.cuGreenCtxCreate(&green, description, device, GREEN_DEFAULT_STREAM))
    return 0 if has_failed else <uintptr_t>green


cdef bint is_capturing(CUstream stream) noexcept nogil:
    """The default stream counts while any stream that it would wait for is being captured."""
    cdef int status = 0
    if api.cuStreamIsCapturing == NULL:
        return False
    cdef CUresult result = api.cuStreamIsCapturing(stream, &status)
    return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT or result == CUDA_SUCCESS and status != 0


def relaxed(function, /, *args):
    """Calls a function that may allocate, without invalidating a capture on another thread."""
    mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        return function(*args)
    finally:
        exchange_mode(mode)


cdef int order(CUstream stream, CUstream source, CUstream waiter, unsigned flags) except -1:
    """In `stream`'s context, records an event on `source`, and makes `waiter` wait for it."""
    cdef CUevent event
    cdef CUcontext context
    check(api.cuStreamGetCtx(stream, &context), "cuStreamGetCtx")
    check(push_if_alive(context), "cuCtxPushCurrent")
    try:
        if is_capturing(NULL):
            return False
        check(api.cuEventCreate(&event, flags), "cuEventCreate")
        try:
            check(api.cuEventRecord(event, source), "cuEventRecord")
            if waiter != source:
                check(api.cuStreamWaitEvent(waiter, event, 0), "cuStreamWaitEvent")
        finally:
            api.cuEventDestroy(event)
    finally:
        pop_anyhow()
    return True
