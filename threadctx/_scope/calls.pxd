from threadctx._scope.entries cimport Entry, ThreadState
from threadctx._scope.scope cimport Binding

cpdef call_bound(Binding binding, function, tuple args, dict kwargs)
cdef int end_idle(ThreadState state) except -1
cdef int leave_to_idle(Entry entry, bint failed) except -1
