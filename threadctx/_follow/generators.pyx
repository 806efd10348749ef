"""Generators and coroutines that are in their scopes only while they run."""

cimport cython
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject

from threadctx._follow.finalizing cimport unwatch, watch
from threadctx._follow.pausing cimport PausedScopes, has_opened
from threadctx._scope.entries cimport (
    BOUND_INSIDE, THREAD, Entry, Followed, ThreadState, thread_state,
)
from threadctx._scope.scope cimport Binding, binding_of, report
from threadctx._scope.tokens cimport ScopeToken, current_task, get_token

import sys

cdef extern from "interpreter.h":
    PyObject **tc_async_generator_finalizer()

# Endings are seen in `finally`. After Cython's `except`, a calling generator would go on handling
# whatever error its own caller was handling then.
cdef object exc_info = sys.exc_info, ENDINGS = (StopIteration, StopAsyncIteration)


cdef class BoundGenerator:
    """Stands for the generator `body`, which runs in `binding` and is cleaned up there.

    One that is `shared` with other holders is not closed when this is dropped.
    """

    cdef object body
    cdef PausedScopes scopes
    cdef bint is_paused, shared
    cdef ContextRef home
    cdef ScopeToken awaits_in  # its innermost scope, while it is paused at an await
    cdef object __weakref__

    def __init__(self, Binding binding not None, body, bint started=False, bint shared=False):
        self.scopes, self.home = PausedScopes(binding), binding._ref
        self.body, self.shared, self.is_paused = body, shared, started
        if started:
            watch(self)

    def __del__(self):
        if self.is_paused:
            unwatch(<PyObject *>self)
            if not self.shared:
                self.close()

    def __dealloc__(self):
        if self.is_paused:  # another finaliser may have started it after its own had run
            unwatch(<PyObject *>self)

    @cython.final
    cdef object step(self, object value, tuple thrown):
        """Sends `value` to the body, or throws `thrown`."""
        if self.awaits_in is not None and is_inside(self.awaits_in):
            # trio runs from_thread.run() within the waiting task, but in the thread's Context.
            return self.body.send(value) if thrown is None else self.body.throw(*thrown)
        cdef ThreadState state = thread_state()
        cdef Followed outer = state.followed
        cdef bint is_coroutine = type(self) is BoundCoroutine
        cdef unsigned long long mark = state.opened
        cdef list unopened = []
        self.awaits_in = None
        try:
            self.scopes.resume(state)
        except BaseException as failure:  # the body hears of it once, and can clean up
            unopened, self.scopes.entries = self.scopes.entries[-1:], []
            if not self.scopes.was_told:
                self.scopes.was_told, thrown = True, (failure,)
        finalizer = None
        if is_coroutine:
            state.followed = Followed(True, current_task(), mark)
            finalizer = bind_new_async_generators(self.home)
        cdef bint has_ended = True
        try:
            result = self.body.send(value) if thrown is None else self.body.throw(*thrown)
            has_ended = False
        finally:
            unbind_new_async_generators(finalizer)
            state.followed = outer
            if has_ended:
                self.end(state, mark, not isinstance(exc_info()[1], ENDINGS))
                self.scopes.entries += unopened
        if has_opened(state, mark):
            if not self.is_paused:
                self.is_paused = True
                watch(self)
            self.awaits_in = get_token() if is_coroutine else None
            self.scopes.pause(state, mark, False)
        self.scopes.entries += unopened
        return result

    @cython.final
    cdef int end(self, ThreadState state, unsigned long long mark, bint body_raised) except -1:
        if self.is_paused:
            self.is_paused = False
            unwatch(<PyObject *>self)
        self.scopes.pause(state, mark, body_raised)
        for entry in self.scopes.entries:
            if (<Entry>entry).kind == THREAD:
                self.scopes.entries.remove(entry)
                return report(BOUND_INSIDE, body_raised)
        return 0

    def __iter__(self):
        return self

    def __next__(self):
        return self.step(None, None)

    def send(self, value, /):
        return self.step(value, None)

    def throw(self, *error):
        return self.step(None, error)

    def close(self):
        if not self.is_paused:
            return self.body.close()
        self.awaits_in = None
        try:  # before Python 3.13, close() on an async generator's step runs no clean-up
            self.step(None, (GeneratorExit(),))
            raise RuntimeError(f"{self.body!r} ignored GeneratorExit")
        finally:
            if isinstance(exc_info()[1], (GeneratorExit, ENDINGS)):
                return None

    def __getattr__(self, name):
        return getattr(self.body, name)  # such as cr_frame, which asyncio and anyio read

    def __repr__(self):
        return repr(self.body)


cdef bint is_inside(ScopeToken scope) except -1:
    """Whether the current Context is a copy that was made inside `scope`."""
    cdef ScopeToken token = get_token()
    while token is not None and token is not scope:
        token = token.below
    return token is not None


cdef object bind_new_async_generators(ContextRef home):
    """Sets the thread's finaliser, which an async generator keeps from its first step."""
    cdef PyObject **slot = tc_async_generator_finalizer()
    if slot[0] == NULL:
        return None
    cdef AsyncGeneratorFinalizer ours = AsyncGeneratorFinalizer.__new__(AsyncGeneratorFinalizer)
    ours.home, ours.replaced = home, <object>slot[0]
    replace(slot, ours)
    return ours


cdef void unbind_new_async_generators(object finalizer) noexcept:
    cdef PyObject **slot = tc_async_generator_finalizer()
    if slot[0] == <PyObject *>finalizer:
        replace(slot, (<AsyncGeneratorFinalizer>finalizer).replaced)


cdef inline void replace(PyObject **slot, object new) noexcept:
    cdef PyObject *old = slot[0]
    Py_INCREF(new)
    slot[0] = <PyObject *>new
    Py_XDECREF(old)


@cython.final
cdef class AsyncGeneratorFinalizer:
    """asyncio closes a dropped async generator, such as a half-sent body, in a task of its own."""

    cdef ContextRef home
    cdef object replaced

    def __call__(self, generator):
        hook = self.replaced
        while type(hook) is AsyncGeneratorFinalizer:
            hook = (<AsyncGeneratorFinalizer>hook).replaced
        loop = getattr(hook, "__self__", None)
        if not hasattr(loop, "call_soon_threadsafe") or loop.is_closed():
            return hook(generator)
        closing = BoundCoroutine(binding_of(self.home), generator.aclose())
        loop.call_soon_threadsafe(loop.create_task, closing)


@cython.final
cdef class BoundCoroutine(BoundGenerator):
    """A BoundGenerator for a coroutine. `async with` works in it."""

    def __await__(self):
        return self

    def then(self, body):
        """Go on in the same scopes with another body: an async generator's next step."""
        self.body = body
        return self
