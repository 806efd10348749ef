"""Runs a function in a Binding: a plain call, or a pool's task."""

from threadctx._scope.tokens cimport ScopeToken
from threadctx._scope.entries cimport (
    CALL, IDLE, UNBALANCED, Entry, ThreadState, clear_stack, close_through, open_entry,
    thread_state,
)
from threadctx._scope.scope cimport Binding, leave, report


cdef inline object call(function, tuple args, dict kwargs):
    return function(*args) if kwargs is None else function(*args, **kwargs)


def call_bound(Binding binding, function, tuple args, dict kwargs):
    cdef Entry entry = open_entry(binding, binding._ref, CALL)
    try:
        result = call(function, args, kwargs)
    except BaseException:
        leave(entry, True)
        raise
    leave(entry, False)
    return result


def run_task(Binding binding, function, tuple args, dict kwargs=None, ScopeToken submitters=None):
    """Run a pool's task, whatever the last one left behind.

    `binding` is None for no context. It wins over `submitters`, the scope that a copy of the
    submitter's Context would bring.
    """
    cdef ThreadState state = thread_state()
    end_idle(state)
    cdef Entry entry = None if binding is None else open_entry(binding, binding._ref, CALL)
    state.placed, state.placed_for = entry, submitters
    cdef bint failed = False
    try:
        return call(function, args, kwargs)
    except BaseException:
        failed = True
        raise
    finally:
        state.placed = state.placed_for = None
        if entry is None:
            report(clear_stack() & ~UNBALANCED, failed)
        else:
            leave_to_idle(entry, failed)


cdef int end_idle(ThreadState state) except -1:
    return close_through(state.top) if state.top is not None and state.top.kind == IDLE else 0


cdef int leave_to_idle(Entry entry, bint failed) except -1:
    """A pool drops a task's arguments and runs its callbacks later, which may need the context."""
    leave(entry, failed)
    try:
        open_entry(entry.binding, entry.ref, IDLE)
    except Exception:
        pass  # the task destroyed it
    return 0
