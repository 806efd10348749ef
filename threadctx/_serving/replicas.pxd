cimport cython

from threadctx._serving.locks cimport AccessSet, Resource

@cython.final
cdef class Usage:
    cdef object device
    cdef Py_ssize_t replicas, load, last_used, calls

@cython.final
cdef class Slot(Resource):
    cdef readonly object replica, device
    cdef Usage usage
    cdef AccessSet access
    cdef Py_ssize_t users
    cdef object key  # of the batch that it is assigned to, if that can have company
    cdef bint is_bulk
    cdef double rests_until  # after a failure, so that failing quickly attracts no work
    cdef object worker

@cython.final
cdef class Replicas:
    cdef list slots
    cdef dict usages  # by GPU
    cdef Py_ssize_t busy, uses
    cdef list ranked_gpus(self)
    cdef Slot first_free(self)
    cdef Slot least_used(self, size_t thread)
    cdef void enter(self, Slot slot) noexcept
    cdef void leave(self, Slot slot) noexcept
