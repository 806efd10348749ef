cimport cython

from threadctx._serving.replicas cimport Replicas
from threadctx._serving.requests cimport Queue

@cython.final
cdef class Batcher:
    cdef Queue queue
    cdef Replicas replicas
    cdef Py_ssize_t max_batch_size, max_waiting, batches_per_gpu
    cdef Py_ssize_t load, returning  # all the calls in the pool, and those that have their outcome
    cdef double patience
    cdef void note_duration(self, double seconds) noexcept
    cdef bint should_grow(self, key, Py_ssize_t count) except -1
    cdef object next_group(self)
    cdef list take(self, group)
