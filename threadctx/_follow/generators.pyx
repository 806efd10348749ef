"""Generators and coroutines that are in their scopes only while they run."""

cimport cython
from cpython.ref cimport Py_DECREF, Py_INCREF, Py_XDECREF, PyObject
from cpython.weakref cimport PyWeakref_NewRef

from threadctx._follow.last_places cimport pin_collected_generators
from threadctx._follow.pausing cimport PausedScopes, has_opened
from threadctx._scope.entries cimport (
    BOUND_INSIDE, THREAD, Entry, Followed, ThreadState, current_task, thread_state,
)
from threadctx._scope.scope cimport Binding, bind, report
from threadctx._scope.tokens cimport ScopeToken, get_token

cdef extern from "coroutines.h":
    int tc_resume(object body, object value, object thrown, PyObject **result)
    object tc_take_error()
    int tc_raise "tc_set_error"(object error) except -1
    bint tc_is_being_freed(PyObject *subject)
    PyObject **tc_async_generator_finalizer()

cdef enum:
    RAISED = -1
    RETURNED = 0
    PAUSED = 1


@cython.final
@cython.no_gc
cdef class CycleFinalizer:
    """Closes a paused body that the cycle collector has found, before it finalises anything.

    Finalisers run in no set order, so the body's own, or that of a generator which it uses, could
    run first, and unbound. Callbacks of weak references all run earlier.
    """

    cdef PyObject *owner  # borrowed
    cdef PyObject *watch  # hidden from the collector, which ignores one that is garbage itself

    def __call__(self, watch):
        cdef BoundGenerator owner
        if self.owner != NULL and not tc_is_being_freed(self.owner):
            owner = <BoundGenerator>self.owner  # held, since closing it may break its cycle
            pin_collected_generators()
            owner.let_go()


@cython.no_gc_clear  # __dealloc__ needs `cycle_finalizer`
cdef class BoundGenerator:
    """Stands for the generator `body`, which runs in `binding` and is cleaned up there.

    One that is `shared` with other holders is not closed when this is dropped.
    """

    cdef object body
    cdef PausedScopes scopes
    cdef CycleFinalizer cycle_finalizer  # set while the body is paused in a scope
    cdef bint shared
    cdef ContextRef home
    cdef ScopeToken awaits_in  # its innermost scope, while it is paused at an await
    cdef object __weakref__

    def __init__(self, Binding binding not None, body, bint started=False, bint shared=False):
        self.scopes, self.home = PausedScopes(binding), binding._ref
        self.body, self.shared = body, shared
        if started:
            self.watch_for_collector()

    def __dealloc__(self):
        if self.cycle_finalizer is not None:
            self.let_go()

    @cython.final
    cdef int let_go(self) except -1:
        try:
            if not self.shared:
                self.close_bound()
        finally:
            self.stop_watching()
        return 0

    @cython.final
    cdef int watch_for_collector(self) except -1:
        cdef CycleFinalizer cycle_finalizer = CycleFinalizer.__new__(CycleFinalizer)
        watch = PyWeakref_NewRef(self, cycle_finalizer)
        Py_INCREF(watch)
        cycle_finalizer.owner, cycle_finalizer.watch = <PyObject *>self, <PyObject *>watch
        self.cycle_finalizer = cycle_finalizer
        return 0

    @cython.final
    cdef void stop_watching(self) noexcept:
        cdef CycleFinalizer cycle_finalizer = self.cycle_finalizer
        if cycle_finalizer is not None:
            self.cycle_finalizer = None
            cycle_finalizer.owner = NULL
            Py_XDECREF(cycle_finalizer.watch)

    @cython.final
    cdef object advance(self, object value, tuple thrown, int *outcome):
        """Send `value`, or throw `thrown`. Returns what the body yields, returns or raises."""
        cdef ThreadState state = thread_state()
        cdef Followed outer = state.followed
        cdef bint is_coroutine = type(self) is BoundCoroutine
        cdef PyObject *sent_back
        cdef unsigned long long mark = state.opened
        cdef list unopened = []
        if self.awaits_in is not None and is_inside(self.awaits_in):
            # trio runs from_thread.run() within the waiting task, but in the thread's Context.
            outcome[0] = tc_resume(self.body, value, thrown, &sent_back)
            return tc_take_error() if outcome[0] == RAISED else take(sent_back)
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
        outcome[0] = tc_resume(self.body, value, thrown, &sent_back)
        error = tc_take_error() if outcome[0] == RAISED else None
        unbind_new_async_generators(finalizer)
        state.followed = outer
        if outcome[0] == RAISED:
            self.end(state, mark, not isinstance(error, StopAsyncIteration))
            return error
        result = take(sent_back)
        if outcome[0] == RETURNED:
            self.end(state, mark, False)
        elif has_opened(state, mark):
            if self.cycle_finalizer is None:
                self.watch_for_collector()
            self.awaits_in = get_token() if is_coroutine else None
            self.scopes.pause(state, mark, False)
        self.scopes.entries += unopened
        return result

    @cython.final
    cdef int end(self, ThreadState state, unsigned long long mark, bint body_raised) except -1:
        self.stop_watching()
        self.scopes.pause(state, mark, body_raised)
        for entry in self.scopes.entries:
            if (<Entry>entry).kind == THREAD:
                self.scopes.entries.remove(entry)
                return report(BOUND_INSIDE, body_raised)
        return 0

    @cython.final
    cdef object step(self, object value, tuple thrown):
        cdef int outcome
        result = self.advance(value, thrown, &outcome)
        if outcome == RETURNED:
            raise StopIteration(result)
        if outcome == RAISED:
            tc_raise(result)
        return result

    def __iter__(self):
        return self

    def __next__(self):
        return self.step(None, None)

    def send(self, value, /):
        return self.step(value, None)

    def throw(self, *error):
        return self.step(None, error)

    def close(self):
        return self.body.close() if self.cycle_finalizer is None else self.close_bound()

    @cython.final
    cdef object close_bound(self):
        cdef int outcome
        self.awaits_in = None
        # Before Python 3.13, close() on an async generator's step runs no clean-up.
        result = self.advance(None, (GeneratorExit(),), &outcome)
        if outcome == RAISED and not isinstance(result, (GeneratorExit, StopAsyncIteration)):
            tc_raise(result)
        if outcome == PAUSED:
            raise RuntimeError(f"{self.body!r} ignored GeneratorExit")

    def __getattr__(self, name):
        return getattr(self.body, name)  # such as cr_frame, which asyncio and anyio read

    def __repr__(self):
        return repr(self.body)


cdef object take(PyObject *reference):
    result = <object>reference
    Py_DECREF(result)
    return result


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
        closing = BoundCoroutine(bind(self.home), generator.aclose())
        loop.call_soon_threadsafe(loop.create_task, closing)


@cython.final
@cython.no_gc_clear
cdef class BoundCoroutine(BoundGenerator):
    """A BoundGenerator for a coroutine. `async with` works in it."""

    def __await__(self):
        return self

    def then(self, body):
        """Go on in the same scopes with another body: an async generator's next step."""
        self.body = body
        return self
