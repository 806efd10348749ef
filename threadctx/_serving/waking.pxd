cimport cython

cdef extern from "semaphore.h" nogil:
    ctypedef struct sem_t:
        pass

@cython.final
cdef class Signal:
    cdef sem_t semaphore
    cdef object green
    cdef Signal follower
    cdef bint waits_in_turn
    cdef int post(self) except -1
    cpdef bint wait(self, double timeout) except -1
    cdef int wait_in_turn(self) except -1

cdef int post_all(list signals) except -1
cdef double now() noexcept
cdef void become_worker() noexcept

# Around a stretch without the GIL: first `dropped_gil`, last `before_gil`, and then `after_gil`.
cdef void dropped_gil() noexcept nogil
cdef bint before_gil() noexcept nogil
cdef void after_gil(bint was_reserved) noexcept
