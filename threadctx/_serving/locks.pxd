cimport cython
from cpython.pythread cimport PyThread_type_lock

@cython.final
cdef class Keys:
    cdef readonly tuple objects  # ordered by address
    cdef bint meets(self, Keys other) noexcept

@cython.final
cdef class AccessSet:
    cdef readonly Keys reads, changes, scratch
    cdef Keys writes
    cdef bint for_pool, overwrites, goes_first, exclusive, has_writes

cdef class Resource:
    cdef public size_t holder, assignee  # the threads that use it and that it is promised to, or 0

cdef class Job:
    cdef public list options  # of Resource: it needs any one of them. None once it needs nothing

@cython.final
@cython.no_gc
cdef class LockRequest:
    cdef AccessSet access
    cdef Job job  # if it waits for this, and not for a lock
    cdef unsigned long long thread, serial
    cdef size_t ident  # as `thread`, but each green thread has its own
    cdef LockRequest inside  # the innermost update that its owner is in
    cdef bint is_update, for_pool, tied_to_thread, nested, held
    cdef bint holds_back, may_give_up, stuck
    cdef bint has_changed  # for an update: whether anything has been written under a lock
    cdef PyThread_type_lock wake

cdef unsigned long long this_thread() noexcept
cdef size_t this_ident() except 0
cdef LockRequest new_request(AccessSet access)
cdef bint begin(LockRequest request, double timeout) except -1
cdef LockRequest acquire(AccessSet access)
cdef void release(LockRequest request) noexcept
cdef bint holds(AccessSet access) except -1
cpdef bint wait_unless_endless(Job job, wait) except -1
cpdef bint is_inside_update() except -1
