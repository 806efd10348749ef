cimport cython

from threadctx._serving.locks cimport Job
from threadctx._serving.waking cimport Signal

@cython.final
cdef class Request(Job):
    cdef object call, context, value, error
    cdef Signal signal  # its caller waits on this, unless it has a future or an event loop
    cdef object future, schedule, notify
    cdef object key  # None if it cannot be joined
    cdef object group, members  # what the queue has it under and in, while it is there
    cdef Py_ssize_t rows
    cdef double arrived
    cdef bint has_caller, is_returning  # a thread is waiting in `pool(...)`, and has been woken
    cdef bint is_submitted
    cdef readonly bint is_done
    cdef int set_key(self, key) except -1

@cython.final
cdef class Queue:
    cdef object groups
    cdef Py_ssize_t size
    cdef int add(self, Request request) except -1
    cdef bint remove(self, Request request) except -1

cdef int deliver(list requests) except -1
