cimport cython

cdef enum:
    BUCKETS = 20

@cython.final
cdef class Histogram:
    cdef double first_bound, total
    cdef Py_ssize_t counts[BUCKETS + 1]
    cdef Py_ssize_t count
    cdef void add(self, double value) noexcept

@cython.final
cdef class Meter:
    cdef Histogram sizes, waits, runs
    cdef Py_ssize_t errors, rejected
    cdef dict reasons
    cdef int note_alone(self, reason) except -1
