cimport cython

from threadctx._serving.waking cimport Signal

@cython.final
cdef class Worker:
    cdef Signal wake
    cdef object thread
    cdef list batch
    cdef object pinned  # a deque of the requests that no other thread may run
    cdef bint is_asleep, is_retired
    cdef int rouse(self) except -1
    cdef int retire(self) except -1
