"""Puts threads to sleep and wakes them, so that each wake costs one switch and not two."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

import _thread
import threading

cdef extern from "semaphore.h" nogil:
    int sem_init(sem_t *, int, unsigned)
    int sem_post(sem_t *)
    int sem_wait(sem_t *)

cdef extern from "gil_spin.h" nogil:
    bint gil_reserve()
    void gil_note_taken()
    void gil_note_dropped()
    void gil_become_next()
    void gil_stop_being_next()
    bint gil_is_worker

cdef Py_ssize_t AWAKE = 8  # enough that the next is always ready, though waking one takes a while

cdef object BuiltinFunction = type(len)


cdef void become_worker() noexcept:
    """This thread will keep the GIL for a whole batch's work, and not one call's."""
    global gil_is_worker
    gil_is_worker = True


cdef void dropped_gil() noexcept nogil:
    gil_note_dropped()


cdef bint before_gil() noexcept nogil:
    return gil_reserve()


cdef void after_gil(bint was_reserved) noexcept:
    if was_reserved:
        gil_note_taken()


@cython.final
cdef class Signal:
    """Each `post` ends one `wait`. Under gevent or eventlet, it is one of their locks."""

    def __cinit__(self):
        sem_init(&self.semaphore, 0, 0)
        if type(_thread.get_ident) is not BuiltinFunction:
            self.green = threading.Semaphore(0)

    cdef int post(self) except -1:
        if self.green is None:
            sem_post(&self.semaphore)
        else:
            self.green.release()
        return 0

    cdef int wait(self) except -1:
        cdef bint was_interrupted = True, is_reserved
        if self.green is not None:
            self.green.acquire()
            return 0
        while was_interrupted:
            with nogil:
                gil_note_dropped()
                was_interrupted = sem_wait(&self.semaphore) != 0
                is_reserved = gil_reserve()
            after_gil(is_reserved)
            if was_interrupted:
                PyErr_CheckSignals()
        return 0

    cdef void wait_in_turn(self) noexcept:
        """For `post_in_turn`. No signal handler runs meanwhile, since others depend on it."""
        with nogil:
            gil_note_dropped()
            while sem_wait(&self.semaphore):
                pass
            gil_become_next()
            if self.follower != NULL:
                sem_post(self.follower)  # slow, so it is done while another thread has the GIL
            is_reserved = gil_reserve()
            gil_stop_being_next()
        after_gil(is_reserved)


cdef void post_in_turn(list signals) noexcept:
    """Wakes a few, and each wakes another as its turn comes. A crowd would fight over the GIL."""
    cdef Py_ssize_t at
    for at in range(len(signals) - AWAKE):
        (<Signal>signals[at]).follower = &(<Signal>signals[at + AWAKE]).semaphore
    for at in range(min(len(signals), AWAKE)):
        sem_post(&(<Signal>signals[at]).semaphore)
