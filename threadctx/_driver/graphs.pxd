cimport cython

from threadctx._driver.cuda_api cimport CUgraph, CUresult
from threadctx._driver.streams cimport Stream

@cython.final
@cython.no_gc
cdef class Graph:
    cdef CUgraph graph
    cdef Stream stream
    cdef readonly size_t size
    cdef CUresult launch(self, Stream after) noexcept nogil
