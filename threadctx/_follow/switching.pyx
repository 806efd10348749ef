"""Makes the thread's GPU follow its current contextvars.Context. See DESIGN.md."""

cimport cython
from cpython.ref cimport PyObject
from cpython.version cimport PY_VERSION_HEX
from cpython.weakref cimport PyWeakref_NewRef

from threadctx._scope.tokens cimport (
    ScopeToken, current_task, get_token, new_token, set_token, tc_is_entered,
)
from threadctx._scope.entries cimport (
    COPIED, IDLE, Entry, Followed, ThreadState, notice_imports, thread_state,
)
from threadctx._scope.imports cimport version
from threadctx._follow.generators cimport bind_new_async_generators, unbind_new_async_generators
from threadctx._follow.pausing cimport PausedScopes, has_opened, scope_ref, unopened

from functools import partial, update_wrapper

from threadctx._follow.frames import raise_in_next_code

cdef extern from "switching.h":
    object tc_attach_to_switches(void (*on_switch)(bint) noexcept)

cdef extern from "Python.h":
    PyObject *PyEval_GetFrame "(PyObject *)PyEval_GetFrame"()

cdef dict kept = {}  # a Context's address -> the scopes that it has and its copies do not


cdef PausedScopes kept_for(object context):
    """The Context's paused scopes, which are dropped along with it."""
    address = <size_t><PyObject *>context
    cdef PausedScopes scopes = kept.get(address)
    if scopes is None:
        scopes = kept[address] = PausedScopes()
        scopes.owner = PyWeakref_NewRef(context, partial(kept.pop, address))
    return scopes


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class TaskStep:
    """The time for which a Context is entered on a thread: one step of a task, or one callback."""

    cdef object context, finalizer, stop_raising
    cdef TaskStep outer
    cdef Followed followed_outside
    cdef unsigned long long mark

    def end(self):
        """Pauses its scopes, though Python may not have left the Context yet."""
        cdef ThreadState state = thread_state()
        while self.context is not None and state.step is not None:
            end_innermost(state)


cdef TaskStep begin(ThreadState state):
    cdef TaskStep step = TaskStep.__new__(TaskStep)
    if state.imports_seen != version():  # a greenlet may switch away in the middle of the step
        notice_imports(state)
    step.context, step.outer, step.mark = <object>current_task(), state.step, state.opened
    step.followed_outside = state.followed
    state.step, state.followed = step, Followed(True, current_task(), state.opened)
    return step


cdef bint is_new_thread():
    """From Python 3.14 a thread may start in a copy of its starter's Context. Only inherit() may
    give it the scope, since a pool's worker would keep that GPU for everyone's work.
    """
    return (PY_VERSION_HEX >= 0x030E0000 and PyEval_GetFrame() != NULL
            and (<object>PyEval_GetFrame()).f_code.co_name == "_bootstrap_inner")


cdef ScopeToken token_for(ThreadState state, TaskStep step):
    """The scope to open. A Context with none takes its thread's, to pass on to its copies."""
    cdef ScopeToken token = get_token()
    if token is not None and step.outer is None and not step.mark and is_new_thread():
        set_token(None)
        return None
    if token is not None and (token.borrower is None or token.borrower() is not step.context):
        return token
    ref = scope_ref()
    if ref is not (None if token is None else token.ref):
        token = None if ref is None else new_token(state.top.binding, ref, None)
        if token is not None:
            token.borrower = PyWeakref_NewRef(step.context, None)
        set_token(token)
    return token


cdef int open_scopes(ThreadState state, TaskStep step) except -1:
    cdef PausedScopes scopes = kept.get(<size_t><PyObject *>step.context) if kept else None
    cdef ScopeToken inherited = token_for(state, step)
    cdef Entry bottom
    if scopes is not None and scopes.entries:
        bottom = scopes.entries[-1]
        inherited = None if bottom.token is None else bottom.token.below
    elif inherited is None or state.top is not None and state.top.token is inherited and (
            state.top.task == current_task()):
        return 0
    elif inherited is state.placed_for and state.top is state.placed:
        return 0  # a pool chose this work's GPU, which wins over the submitter's
    elif scopes is None:
        scopes = PausedScopes()
    if inherited is not None and inherited.ref is not None:
        scopes.entries.append(unopened(inherited.ref, COPIED))
    if not scopes.entries:
        return 0
    state.is_switching = True
    try:
        scopes.resume(state)
    except BaseException as error:
        scopes.entries = []
        if not scopes.was_told:
            step.stop_raising = raise_in_next_code(error)
    else:
        if state.top.ref.context != NULL:
            step.finalizer = bind_new_async_generators(state.top.ref)
    finally:
        state.is_switching = False
    return 0


cdef int end_innermost(ThreadState state) except -1:
    cdef TaskStep step = state.step
    cdef Entry entry
    context, step.context = step.context, None
    state.step, state.followed = step.outer, step.followed_outside
    if step.stop_raising is not None and step.stop_raising():
        kept_for(context).was_told = True
    unbind_new_async_generators(step.finalizer)
    if not has_opened(state, step.mark):
        return 0
    cdef PausedScopes scopes = PausedScopes()
    state.is_switching = True
    try:
        return scopes.pause(state, step.mark, False)
    finally:
        state.is_switching = False
        # The variable is enough to open an inherited scope again, unless the task switched GPU.
        paused = [entry for entry in scopes.entries if entry.kind != IDLE
                  and (entry.kind != COPIED or entry.switched_to is not None or entry.choices)]
        if paused:
            kept_for(context).entries = paused


cdef int end_those_that_were_left(ThreadState state) except -1:
    while state.step is not None and not tc_is_entered(<void *>(<TaskStep>state.step).context):
        end_innermost(state)
    return 0


cdef bint is_outside_step(ThreadState state) noexcept:
    return tc_is_entered(current_task()) and (
        state.step is None or <void *>(<TaskStep>state.step).context != current_task())


cdef void on_switch(bint may_have_entered) noexcept:
    cdef ThreadState state = thread_state()
    end_those_that_were_left(state)
    if may_have_entered and is_outside_step(state):
        open_scopes(state, begin(state))


def attach():
    """From now on, switches are followed. Before Python 3.14, returns the new `Context.run`."""
    return tc_attach_to_switches(on_switch)


@cython.final
cdef class SteppedCallback:
    """A callback for a loop that enters its Context in compiled code, where we cannot see that."""

    cdef object callback

    def __init__(self, callback):
        self.callback = callback

    def __call__(self, *args):
        cdef TaskStep step = begin_step_late()
        if step is None:
            return self.callback(*args)
        try:
            open_scopes(thread_state(), step)
            return self.callback(*args)
        finally:
            step.end()

    def __getattr__(self, name):
        return getattr(self.callback, name)

    def __repr__(self):
        return repr(self.callback)


def scheduling_steps(method, Py_ssize_t at):
    """Wraps one of such a loop's methods, whose callback is argument number `at`.

    It is compiled, as they are, since a Python wrapper would cost a small request a tenth.
    """

    @cython.binding(True)
    def schedule(*args, **kwargs):
        if len(args) > at and callable(args[at]):
            args = args[:at] + (SteppedCallback(args[at]),) + args[at + 1:]
        elif callable(kwargs.get("callback")):
            kwargs["callback"] = SteppedCallback(kwargs["callback"])
        return method(*args, **kwargs)

    return update_wrapper(schedule, method, updated=())


cpdef TaskStep begin_step_late():
    """A TaskStep for a Context that was entered unseen, or None if there is no such Context."""
    cdef ThreadState state = thread_state()
    end_those_that_were_left(state)
    return begin(state) if is_outside_step(state) else None


def count_opened():
    return thread_state().opened


def has_scopes_since(unsigned long long mark, bint close):
    """Whether this thread has scopes that opened after `count_opened()` gave `mark`."""
    cdef ThreadState state = thread_state()
    found = has_opened(state, mark)
    if close:
        PausedScopes().pause(state, mark, False)
    return found
