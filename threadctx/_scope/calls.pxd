from threadctx._scope.entries cimport Entry, ThreadState

cdef int end_idle(ThreadState state) except -1
cdef int leave_to_idle(Entry entry, bint failed) except -1
