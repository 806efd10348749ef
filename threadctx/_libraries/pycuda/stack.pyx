"""The hook that keeps PyCUDA's own stack of contexts in line with the driver's."""

cimport cython
from libc.stdint cimport uintptr_t

from threadctx._driver.cuda_api cimport CUcontext, check, peek, pop, pop_anyhow, push_if_alive
from threadctx._scope.library_hooks cimport LibraryHook, guard_thread_exit


cdef inline bint same_wrapper(object a, object b) except -1:
    # Equality compares the CUDA handle alone; the hash tells two wrappers of it apart.
    return a is b or (a is not None and b is not None and hash(a) == hash(b))


@cython.final
cdef class MirroredStack(LibraryHook):
    """Keeps the wrapper `chosen[0]` on top of PyCUDA's stack, which holds one slot of the driver's.

    `context_class` has `push`, `pop` and `get_current`. With `any_wrapper`, a wrapper of the same
    context that is current already will do. `renew()` replaces a wrapper that a user has
    detached.
    """

    cdef object push, pop_top, top, renew
    cdef list chosen
    cdef bint any_wrapper

    def __init__(self, context_class, list chosen not None, bint any_wrapper, renew=None):
        self.push, self.pop_top = context_class.push, context_class.pop
        self.top = context_class.get_current
        self.chosen, self.any_wrapper, self.renew = chosen, any_wrapper, renew

    cdef object enter(self, CUcontext context, CUcontext previous):
        guard_thread_exit()
        wrapper = self.chosen[0]
        below = self.top() if previous != NULL else None
        if below is not None and (
            same_wrapper(below, wrapper)
            or self.any_wrapper and below.handle == <uintptr_t>context
        ):
            return below, None
        self.push(wrapper)
        if self.renew is not None and not same_wrapper(self.top(), wrapper):
            if below is None:
                pop()
            wrapper = self.renew()
            self.push(wrapper)
        return below, wrapper

    cdef bint leave(self, object saved) except -1:
        below, pushed = <tuple>saved
        if pushed is not None and same_wrapper(self.top(), pushed):
            try:
                self.pop_top()
            except Exception:
                pass  # the body has emptied the driver's stack; see below
        if same_wrapper(self.top(), below):
            return False
        self.unwind_to(below)
        return True

    cdef int unwind_to(self, object wanted) except -1:
        """Make `wanted` PyCUDA's current context, and leave the driver's stack as it is."""
        removed = []
        while not same_wrapper(self.top(), wanted):
            if self.top() is None:
                for wrapper in [*reversed(removed), wanted]:
                    self.push_aside(wrapper)
                break
            removed.append(self.top())
            self.pop_aside()
        return 0

    cdef int pop_aside(self) except -1:
        self.push_decoy()
        self.pop_top()
        if self.top() is not None:
            pop()
        return 0

    cdef int push_aside(self, object wrapper) except -1:
        if self.top() is not None:
            self.push_decoy()
        self.push(wrapper)
        return pop()

    cdef int push_decoy(self) except -1:
        """Give PyCUDA an entry to pop, since it takes the driver's top entry for its own."""
        return check(push_if_alive(<CUcontext><uintptr_t>self.top().handle), "cuCtxPushCurrent")

    def clear(self):
        """Empty PyCUDA's stack, and leave the driver's as it is. Returns it, bottom first."""
        removed = []
        while self.top() is not None:
            removed.insert(0, self.top())
            self.pop_aside()
        return removed

    def refill(self, wrappers):
        """Undo `clear`."""
        for wrapper in wrappers:
            self.push_aside(wrapper)

    def call(self, action):
        """Call `action()` with the wrapper current. No other library hears of it."""
        cdef CUcontext context = <CUcontext><uintptr_t>self.chosen[0].handle
        cdef CUcontext previous = peek()
        check(push_if_alive(context), "cuCtxPushCurrent")
        try:
            saved = self.enter(context, previous)
            try:
                action()
            finally:
                self.leave(saved)
        finally:
            pop_anyhow()
