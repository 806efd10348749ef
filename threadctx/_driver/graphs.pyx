"""CUDA graphs, and the pinned memory that they copy from and to. Each is freed when dropped."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

from threadctx._driver.cuda_api cimport (
    CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_ERROR_NOT_READY, CUDA_SUCCESS, Driver, api, check,
    pop_anyhow, push_if_alive,
)
from threadctx._driver.streams cimport exchange_mode, is_capturing

cdef extern from "loader.h" nogil:
    unsigned long long tc_put_small_kernels_first(Driver *driver, CUgraph graph, size_t nodes)

BYTES_PER_NODE = 4096  # about what the driver keeps for each kernel of a graph


def are_supported():
    return api.has_graphs


@cython.final
@cython.no_gc
cdef class Graph:
    """What `work()` queues on `stream`, ready to launch there. None of it has run."""

    def __init__(self, Stream stream not None, work, *, bint small_kernels_first=False):
        cdef CUgraph captured = NULL
        cdef CUresult result
        cdef size_t nodes = 0
        cdef unsigned long long flags = 0
        self.stream = stream
        check(push_if_alive(stream.context), "cuCtxPushCurrent")
        # The other modes of capture forbid allocating, to this thread or to all.
        mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            result = api.cuStreamBeginCapture(stream.stream, CU_STREAM_CAPTURE_MODE_RELAXED)
            check(result, "cuStreamBeginCapture")
            try:
                work()
            finally:
                result = api.cuStreamEndCapture(stream.stream, &captured)
            check(result, "cuStreamEndCapture")
            check(api.cuGraphGetNodes(captured, NULL, &nodes), "cuGraphGetNodes")
            with nogil:
                if small_kernels_first:
                    flags = tc_put_small_kernels_first(api, captured, nodes)
                result = api.cuGraphInstantiate(&self.graph, captured, flags)
            check(result, "cuGraphInstantiate")
            self.size = nodes * BYTES_PER_NODE
        finally:
            if captured != NULL:
                api.cuGraphDestroy(captured)
            exchange_mode(mode)
            pop_anyhow()

    def __dealloc__(self):
        if self.graph != NULL and self.stream.is_alive():  # not after a reset or a fork
            mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
            api.cuGraphExecDestroy(self.graph)
            exchange_mode(mode)

    cdef CUresult launch(self, Stream after) noexcept nogil:
        """Waits for `after`, which may be changing weights, and then runs the graph to its end."""
        cdef CUresult result = push_if_alive(self.stream.context)
        if result != CUDA_SUCCESS:
            return result
        mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
        if not is_capturing(after.stream):
            result = api.cuStreamQuery(after.stream)
        if result == CUDA_ERROR_NOT_READY:
            result = api.cuStreamSynchronize(after.stream)
        if result == CUDA_SUCCESS:
            result = api.cuGraphLaunch(self.graph, self.stream.stream)
        if result == CUDA_SUCCESS:
            result = api.cuStreamSynchronize(self.stream.stream)
        exchange_mode(mode)
        pop_anyhow()
        return result


@cython.final
@cython.no_gc
cdef class PinnedMemory:
    """A buffer for copies on `stream`, whose context must be current."""

    cdef void *address
    cdef readonly size_t size
    cdef Stream stream

    def __init__(self, Stream stream not None, size_t size):
        self.stream, self.size = stream, size
        mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
        with nogil:
            result = api.cuMemAllocHost(&self.address, size or 1)
        exchange_mode(mode)
        check(result, "cuMemAllocHost")

    @property
    def start(self):
        return <size_t>self.address

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.address, self.size, False, flags)

    def __dealloc__(self):
        if self.address != NULL and self.stream.is_alive():
            with nogil:
                mode = exchange_mode(CU_STREAM_CAPTURE_MODE_RELAXED)
                api.cuMemFreeHost(self.address)
                exchange_mode(mode)
