"""Makes the thread's GPU follow its current contextvars.Context. See DESIGN.md."""

cimport cython
from cpython.ref cimport PyObject
from cpython.version cimport PY_VERSION_HEX
from cpython.weakref cimport PyWeakref_NewRef

from threadctx._core.carried cimport (
    Carried, get_carried, new_carried, set_carried, tc_is_entered, tc_task_context,
)
from threadctx._core.entries cimport (
    CARRIED, IDLE, Entry, Followed, ThreadState, task_is_followed, thread_state,
)
from threadctx._core.scope cimport report
from threadctx._scopes.pausing cimport (
    bind_new_async_generators, has_opened, pause_entries, resume, scope_ref, to_be_opened,
    unbind_new_async_generators,
)

from functools import update_wrapper

from threadctx._inherit.frames import raise_in_next_code

cdef extern from "switching.h":
    object tc_attach_to_switches(void (*on_switch)(bint) noexcept)

cdef extern from "Python.h":
    PyObject *PyEval_GetFrame "(PyObject *)PyEval_GetFrame"()

cdef dict records = {}  # a Context's address -> Record


@cython.final
cdef class Record:
    """What a Context has that its copies do not. It goes when the Context does."""

    cdef size_t address
    cdef object watch
    cdef list paused  # innermost first
    cdef bint was_told  # that its GPU cannot be had

    def __call__(self, watch):
        self.watch = None
        records.pop(self.address, None)


cdef Record record_for(object context):
    cdef size_t address = <size_t><PyObject *>context
    cdef Record record = records.get(address)
    if record is None:
        record = records[address] = Record.__new__(Record)
        record.address, record.watch = address, PyWeakref_NewRef(context, record)
    return record


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Visit:
    """The time for which a Context is entered on a thread: one step of a task, or one callback."""

    cdef object context, finalizer, stop_raising
    cdef Visit outer
    cdef Followed followed_outside
    cdef unsigned long long mark

    def end(self):
        """Pauses its scopes, though Python may not have left the Context yet."""
        cdef ThreadState state = thread_state()
        while self.context is not None and state.visit is not None:
            end_innermost(state)


cdef Visit begin(ThreadState state):
    cdef Visit visit = Visit.__new__(Visit)
    visit.context, visit.outer, visit.mark = <object>tc_task_context(), state.visit, state.opened
    visit.followed_outside = state.followed
    state.visit, state.followed = visit, Followed(True, tc_task_context(), state.opened)
    return visit


cdef bint is_new_thread():
    """From Python 3.14 a thread may start in a copy of its starter's Context. Only inherit() may
    give it the scope, since a pool's worker would keep that GPU for everyone's work.
    """
    return (PY_VERSION_HEX >= 0x030E0000 and PyEval_GetFrame() != NULL
            and (<object>PyEval_GetFrame()).f_code.co_name == "_bootstrap_inner")


cdef Carried carried_into(ThreadState state, Visit visit):
    """A Context with no scope borrows its thread's, so that copies take that to other threads."""
    cdef Carried carried = get_carried()
    if carried is not None and visit.outer is None and not visit.mark and is_new_thread():
        set_carried(None)
        return None
    if carried is not None and (carried.borrower is None or carried.borrower() is not visit.context):
        return carried
    ref = scope_ref()
    if ref is not (None if carried is None else carried.ref):
        carried = None if ref is None else new_carried(state.top.binding, ref, None)
        if carried is not None:
            carried.borrower = PyWeakref_NewRef(visit.context, None)
        set_carried(carried)
    return carried


cdef int open_scopes(ThreadState state, Visit visit) except -1:
    cdef Record record = records.get(<size_t><PyObject *>visit.context) if records else None
    cdef list entries = None if record is None else record.paused
    cdef Carried inherited = carried_into(state, visit)
    cdef Entry bottom
    if entries:
        record.paused, bottom = None, entries[-1]
        inherited = None if bottom.carried is None else bottom.carried.below
    elif inherited is None or state.top is not None and state.top.carried is inherited and (
            state.top.task == tc_task_context()):
        return 0
    elif inherited is state.placed_for and state.top is state.placed:
        return 0  # a pool has placed this work, and knew more than the variable does
    if inherited is not None and inherited.ref is not None:
        entries = (entries or []) + to_be_opened(inherited.ref, CARRIED)
    if not entries:
        return 0
    state.is_switching = True
    try:
        resume(state, entries)
    except BaseException as error:
        if record is None or not record.was_told:
            visit.stop_raising = raise_in_next_code(error)
    else:
        if state.top.ref.context != NULL:
            visit.finalizer = bind_new_async_generators(state.top.ref)
    finally:
        state.is_switching = False
    return 0


cdef int end_innermost(ThreadState state) except -1:
    cdef Visit visit = state.visit
    cdef Entry entry
    context, visit.context = visit.context, None
    state.visit, state.followed = visit.outer, visit.followed_outside
    if visit.stop_raising is not None and visit.stop_raising():
        record_for(context).was_told = True
    unbind_new_async_generators(visit.finalizer)
    if not has_opened(state, visit.mark):
        return 0
    paused = []
    state.is_switching = True
    try:
        faults = pause_entries(state, visit.mark, paused)
    finally:
        state.is_switching = False
        # The variable is enough to open an inherited scope again, unless the task switched GPU.
        paused = [entry for entry in paused if entry.kind != IDLE
                  and (entry.kind != CARRIED or entry.switched_to is not None)]
        if paused:
            record_for(context).paused = paused
    return report(faults, False) if faults else 0


cdef int end_those_that_were_left(ThreadState state) except -1:
    while state.visit is not None and not tc_is_entered(<void *>(<Visit>state.visit).context):
        end_innermost(state)
    return 0


cdef bint is_unvisited(ThreadState state) noexcept:
    return tc_is_entered(tc_task_context()) and (
        state.visit is None or <void *>(<Visit>state.visit).context != tc_task_context())


cdef void on_switch(bint may_have_entered) noexcept:
    cdef ThreadState state = thread_state()
    end_those_that_were_left(state)
    if may_have_entered and is_unvisited(state):
        open_scopes(state, begin(state))


def attach():
    """From now on, switches are followed. Before Python 3.14, returns the new `Context.run`."""
    return tc_attach_to_switches(on_switch)


@cython.final
cdef class Visiting:
    """A callback for a loop that enters its Context in compiled code, where we cannot see that."""

    cdef object callback

    def __init__(self, callback):
        self.callback = callback

    def __call__(self, *args):
        cdef ThreadState state = thread_state()
        end_those_that_were_left(state)
        if not is_unvisited(state):
            return self.callback(*args)
        cdef Visit visit = begin(state)
        try:
            open_scopes(state, visit)
            return self.callback(*args)
        finally:
            visit.end()

    def __getattr__(self, name):
        return getattr(self.callback, name)

    def __repr__(self):
        return repr(self.callback)


def scheduling_visits(method, Py_ssize_t at):
    """Wraps one of such a loop's methods, whose callback is argument number `at`.

    It is compiled, as they are, since a Python wrapper would cost a small request a tenth.
    """

    @cython.binding(True)
    def schedule(*args, **kwargs):
        if len(args) > at and callable(args[at]):
            args = args[:at] + (Visiting(args[at]),) + args[at + 1:]
        elif callable(kwargs.get("callback")):
            kwargs["callback"] = Visiting(kwargs["callback"])
        return method(*args, **kwargs)

    return update_wrapper(schedule, method, updated=())


def visit_late():
    """A Visit for a Context that was entered unseen, or None if there is no such Context."""
    cdef ThreadState state = thread_state()
    end_those_that_were_left(state)
    return begin(state) if is_unvisited(state) else None


def is_followed():
    return task_is_followed()


def count_opened():
    return thread_state().opened


def has_scopes_since(unsigned long long mark, bint close):
    """Whether this thread has scopes that opened after `count_opened()` gave `mark`."""
    cdef ThreadState state = thread_state()
    found = has_opened(state, mark)
    if close:
        pause_entries(state, mark, [])
    return found
