cimport cython

from threadctx._scope.entries cimport Entry
from threadctx._scope.contexts cimport ContextRef

@cython.final
cdef class Binding:
    cdef readonly ContextRef _ref
    cdef unsigned stray_exits
    cdef bint is_captured
    cdef object __weakref__

cpdef Binding binding_of(ContextRef ref)
cdef ContextRef current_ref()
cdef Entry open_block(Binding binding)
cpdef bind_until_thread_ends(Binding binding, bint inherited=*)
cdef int leave(Entry entry, bint body_raised) except -1
cdef int report(int faults, bint body_raised) except -1
