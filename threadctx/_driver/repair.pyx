"""Puts a thread's context stack right after a scope's body has unbalanced it."""

from libc.stdint cimport uintptr_t

from threadctx._driver.cuda_api cimport (
    CUDA_ERROR_INVALID_CONTEXT, CUresult, get_current, identify, push, push_if_alive, set_current,
)


cdef list take_all(CUcontext popped):
    """Empty the stack, since the driver cannot report it otherwise. Bottom entry first."""
    cdef CUresult result
    taken = [<uintptr_t>popped] if popped != NULL else []
    while True:
        result = api.cuCtxPopCurrent(&popped)
        if result == CUDA_ERROR_INVALID_CONTEXT:
            break
        if result != CUDA_SUCCESS:
            # The driver has a second way to pop.
            get_current(&popped)
            if popped == NULL:
                break
            set_current(NULL)
        taken.append(<uintptr_t>popped)
    taken.reverse()
    return taken


cdef list intended_stack(list found, uintptr_t slot, list expected):
    """The likeliest stack before the scope. When in doubt, other libraries' entries stay."""
    cdef Py_ssize_t position = 0
    if not expected:
        return []
    for matched, handle in enumerate(expected):
        try:
            position = found.index(handle, position) + 1
        except ValueError:
            return found + expected[matched:]
    depths = [d for d in range(position, len(found) + 1) if found[d - 1] == expected[-1]]
    if len(found) - 1 in depths:  # nothing was amiss but a driver call
        return found[:-1]
    under_slot = [d for d in depths if d < len(found) and found[d] == slot]
    return found[:(under_slot or depths)[-1]]


cdef bint rebuild_stack(CUcontext popped, CUcontext slot, list expected) except -1:
    """Make the last of `expected` current again; returns whether the body was at fault.

    `popped` is what leaving has popped already. `slot` is what the scope pushed. `expected`
    holds, bottom first, what was current when each open scope began; empty means no context.
    """
    cdef unsigned long long serial
    cdef CUcontext context
    found = take_all(popped)
    intended = intended_stack(found, <uintptr_t>slot, expected)
    for handle in intended:
        context = <CUcontext><uintptr_t>handle
        if push_if_alive(context) != CUDA_SUCCESS and identify(context, &serial) == CUDA_SUCCESS:
            push(context)
    return not found or found[:-1] != intended
