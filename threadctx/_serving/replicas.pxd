cimport cython

from threadctx._serving.locks cimport AccessSet, Resource

@cython.final
cdef class Slot(Resource):
    cdef readonly object replica, device
    cdef AccessSet access
    cdef Py_ssize_t users
    cdef object key  # of the batch that it is assigned to, if that can have company
    cdef object worker

@cython.final
cdef class Replicas:
    cdef list slots
    cdef dict shares, loads, last_used, calls  # each by GPU
    cdef Py_ssize_t busy, uses
    cdef Slot first_free(self)
    cdef Slot least_used(self, size_t thread)
    cdef int enter(self, Slot slot) except -1
    cdef int leave(self, Slot slot) except -1
