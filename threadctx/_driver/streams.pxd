cimport cython

from threadctx._driver.cuda_api cimport CUcontext, CUresult, CUstream, api

@cython.final
@cython.no_gc
cdef class Stream:
    cdef CUstream stream
    cdef CUcontext context, green  # these and the next two are known only for a stream of ours
    cdef object life
    cdef readonly object device
    cpdef bint is_alive(self)
    cdef CUresult query(self) noexcept nogil
    cdef CUresult wait(self) noexcept nogil

cdef bint is_capturing(CUstream stream) noexcept nogil


cdef inline int exchange_mode(int mode) noexcept nogil:
    """Sets this thread's mode of capture, and returns the last."""
    if api.cuThreadExchangeStreamCaptureMode != NULL:
        api.cuThreadExchangeStreamCaptureMode(&mode)
    return mode
