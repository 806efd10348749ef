cimport cython

from threadctx._serving.locks cimport Job
from threadctx._serving.waking cimport Signal

cdef class Call:
    cdef public object key, family, skip_reason
    cdef public Py_ssize_t rows, max_rows, bucket
    cdef public bint uses_replica, is_raw

@cython.final
cdef class Request(Job):
    cdef Call call
    cdef object context, error
    cdef readonly object value
    cdef Signal signal  # its caller waits on this, unless it has a future or an event loop
    cdef object future, schedule, notify
    cdef object function  # it takes the place of the back end's `run`
    cdef object streams  # the pool's open ones, which may be what it is waiting for
    cdef object key  # None if it cannot be joined
    cdef object group, members  # what a queue has it under and in, while it is there
    cdef list siblings  # all the items of its `many`, until one of them starts
    cdef list folded, unfolded  # the items that it also stands for, and where their requests go
    cdef tuple item  # once unfolded: it takes the place of the one in `call`
    cdef Py_ssize_t count  # of the calls that it stands for
    cdef double arrived, queued
    cdef bint has_caller, is_returning  # a thread is waiting in `pool(...)`, and has been woken
    cdef bint is_submitted, has_waited
    cdef public bint is_bulk, is_limited  # by max_waiting and queue_timeout
    cdef readonly bint is_done
    cdef int set_call(self, Call call, bint joins) except -1
    cdef Call own_call(self)
    cdef int forget(self) except -1
    cdef list unfold(self)

@cython.final
cdef class Queue:
    cdef object groups, bulk_groups, by_age
    cdef double timeout
    cdef Py_ssize_t size, bulk, limited
    cdef Py_ssize_t passed_over  # how many batches have gone ahead of the bulk
    cdef int add(self, Request request) except -1
    cdef int remove(self, Request request) except -1
    cdef int unfold(self, Request first) except -1
    cdef list first_late(self)
    cdef list everything(self)

cdef int deliver(list requests) except -1
