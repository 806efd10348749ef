cimport cython

from threadctx._scope.contexts cimport ContextRef

cdef extern from "interpreter.h":
    void *current_task "tc_task_context"()  # an identity for the running task or greenlet
    bint tc_is_entered(void *context)
    bint tc_in_generator()
    object tc_variables()
    void tc_restore_variables(object variables)

@cython.final
cdef class ScopeToken:
    cdef object binding  # if it is a `with` block's
    cdef ContextRef ref  # None if neither it nor any below has a GPU
    cdef ScopeToken below
    cdef unsigned generation
    cdef object borrower  # a weak reference to the Context that took it from its thread, or None

cdef bint loops_are_followed
cdef set always_carrying

cpdef ScopeToken get_token()
cdef int set_token(ScopeToken token) except -1
cdef ScopeToken new_token(object binding, ContextRef ref, ScopeToken below)


cdef inline bint is_carrying() noexcept:
    """Setting a ContextVar costs half as much as a scope, so plain threads leave it alone."""
    return loops_are_followed and (len(always_carrying) or tc_is_entered(current_task()))
