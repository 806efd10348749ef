from threadctx._scope.contexts cimport ContextRef
from threadctx._scope.entries cimport Entry, Followed, Kind, ThreadState

cdef class PausedScopes:
    cdef list entries  # innermost first
    cdef bint was_told  # whether their code has heard that a GPU cannot be had
    cdef Followed followed  # this and `step` are what a greenlet was in the middle of
    cdef object step
    cdef object owner  # a weak reference to the Context that has them
    cdef int resume(self, ThreadState state) except -1
    cdef int pause(self, ThreadState state, unsigned long long mark, bint body_raised) except -1

cdef ContextRef scope_ref()
cdef Entry unopened(ContextRef ref, Kind kind)
cdef bint has_opened(ThreadState state, unsigned long long mark) noexcept
