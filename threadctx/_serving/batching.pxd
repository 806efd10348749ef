cimport cython

from threadctx._serving.replicas cimport Replicas, Slot
from threadctx._serving.requests cimport Call, Queue, Request

@cython.final
cdef class Batcher:
    cdef Queue queue, raw_queue
    cdef Slot preprocessor
    cdef Replicas replicas
    cdef Py_ssize_t max_batch_size, max_waiting, batches_per_gpu, bulk_per_gpu
    cdef Py_ssize_t load, returning  # the calls that are not bulk, and those that have an outcome
    cdef double patience
    cdef double quickest, per_position  # the least seconds for a batch, and for a padded position
    cdef Queue queue_for(self, Call call)
    cdef Py_ssize_t waiting(self) noexcept
    cdef list everything(self)
    cdef int note_duration(self, list batch, double seconds) except -1
    cdef bint should_grow(self, Call call, Py_ssize_t count, bint is_bulk) except -1
    cdef bint has_room(self, Queue queue, bint is_bulk) noexcept
    cdef Request next_in(self, Queue queue)
    cdef list take(self, Queue queue, Request first)
    cdef list add_other_lengths(self, groups, list batch, Py_ssize_t rows)
