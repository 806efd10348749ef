"""Puts threads to sleep and wakes them, so that each wake costs one switch and not two."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EINTR, errno
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

import _thread
import os
import threading

cdef extern from "semaphore.h" nogil:
    int sem_init(sem_t *, int, unsigned)
    int sem_post(sem_t *)
    int sem_wait(sem_t *)
    int sem_timedwait(sem_t *, timespec *)

cdef extern from "gil_spin.h" nogil:
    bint gil_reserve()
    void gil_note_taken()
    void gil_note_dropped()
    void gil_become_next()
    void gil_stop_being_next()
    long long gil_now()
    bint gil_is_worker

cdef extern from "Python.h":
    unsigned long PyThread_get_thread_ident()

cdef Py_ssize_t AWAKE = 8  # enough that the next caller is always ready, though waking one is slow
cdef object BuiltinFunction = type(len)
cdef unsigned long main_thread = threading.main_thread().ident


cdef double now() noexcept:
    """As `time.monotonic`."""
    return gil_now() * 1e-9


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

    cpdef bint wait(self, double timeout) except -1:
        """Returns False after `timeout` seconds. With 0 there is no limit."""
        cdef timespec end
        cdef int error = EINTR
        if self.green is not None:
            return self.green.acquire(timeout=timeout or None)
        clock_gettime(CLOCK_REALTIME, &end)
        cdef long long nanoseconds = end.tv_nsec + <long long>(timeout * 1e9)
        end.tv_sec, end.tv_nsec = end.tv_sec + nanoseconds // 1000000000, nanoseconds % 1000000000
        while error == EINTR:
            with nogil:
                dropped_gil()
                if timeout:
                    error = sem_timedwait(&self.semaphore, &end)
                else:
                    error = sem_wait(&self.semaphore)
                error = errno if error else 0
                is_reserved = before_gil()
            after_gil(is_reserved)
            if error == EINTR:
                PyErr_CheckSignals()
        return not error

    cdef int wait_in_turn(self) except -1:
        """Waits for the one `post` that will come, and may then wake another thread."""
        if self.green is not None or PyThread_get_thread_ident() == main_thread:
            return self.wait(0)  # no other thread may rely on one that can be interrupted
        self.waits_in_turn = True
        with nogil:
            dropped_gil()
            while sem_wait(&self.semaphore):
                pass
            gil_become_next()
            if self.follower is not None:
                sem_post(&self.follower.semaphore)  # slow, so done while another has the GIL
            is_reserved = before_gil()
            gil_stop_being_next()
        after_gil(is_reserved)
        return 0


cdef int post_all(list signals) except -1:
    """Wakes a few, and each wakes another as its turn comes. A crowd would fight over the GIL."""
    cdef Signal signal
    cdef list in_turn = [], at_once = []
    for signal in signals:
        if signal.waits_in_turn:
            in_turn.append(signal)
            if len(in_turn) > AWAKE:
                (<Signal>in_turn[-1 - AWAKE]).follower = signal
                continue
        at_once.append(signal)
    for signal in at_once:
        signal.post()
    return 0


def note_main_thread():
    global main_thread
    main_thread = PyThread_get_thread_ident()


os.register_at_fork(after_in_child=note_main_thread)
