cimport cython

cdef extern from "semaphore.h" nogil:
    ctypedef struct sem_t:
        pass

@cython.final
cdef class Signal:
    cdef sem_t semaphore
    cdef sem_t *follower
    cdef object green
    cdef int post(self) except -1
    cdef int wait(self) except -1
    cdef void wait_in_turn(self) noexcept

cdef void post_in_turn(list signals) noexcept
cdef void become_worker() noexcept

# Around a stretch without the GIL: first `dropped_gil`, last `before_gil`, and then `after_gil`.
cdef void dropped_gil() noexcept nogil
cdef bint before_gil() noexcept nogil
cdef void after_gil(bint was_reserved) noexcept
