"""The open scopes as the value of a ContextVar, so that each copy of a Context has them."""

cimport cython
from cpython.contextvars cimport PyContextVar_Set, get_value

from threadctx._driver.cuda_api cimport api

from contextvars import Context, ContextVar

cdef object variable = ContextVar("threadctx scope", default=None)

# While this holds anything, a scope outside any task sets the variable too.
always_carrying = carrying_everywhere = set()


@cython.final
cdef class ScopeToken:
    """One scope, above those that were open around it. It never changes."""

    def __reduce__(self):
        return type(None), ()  # a scope belongs to its process

    def __copy__(self):
        return self

    def __deepcopy__(self, memo):
        return self


def start_carrying():
    global loops_are_followed
    loops_are_followed = True


cpdef ScopeToken get_token():
    """Returns this task's scope, or None if it was opened before a fork."""
    cdef ScopeToken token = get_value(variable) if loops_are_followed else None
    return token if token is not None and token.generation == api.generation else None


cdef int set_token(ScopeToken token) except -1:
    PyContextVar_Set(variable, token)
    return 0


cdef ScopeToken new_token(object binding, ContextRef ref, ScopeToken below):
    cdef ScopeToken token = ScopeToken.__new__(ScopeToken)
    token.binding, token.below, token.generation = binding, below, api.generation
    token.ref = ref if ref.context != NULL else None if below is None else below.ref
    return token


cdef int check_context_layout() except -1:
    """interpreter.h copies the layout of a Context, which Python keeps private."""
    context = Context()

    def is_entered():
        return tc_is_entered(<void *>context)

    if (is_entered(), context.run(is_entered), is_entered()) != (False, True, False):
        raise ImportError("threadctx does not fit this Python's contextvars. Upgrade threadctx.")
    return 0


check_context_layout()
