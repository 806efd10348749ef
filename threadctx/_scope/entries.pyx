"""Each thread's record of the scopes that it is in, and the pushes and pops behind them."""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport uintptr_t

from threadctx._scope.tokens cimport (
    current_task, get_token, is_carrying, new_token, set_token, tc_restore_variables, tc_variables,
)
from threadctx._driver.cuda_api cimport api, get_current, peek, push, set_current
from threadctx._driver.repair cimport pop_to, rebuild_stack
from threadctx._scope.library_hooks cimport drop_exit_guard
from threadctx._scope.imports cimport version

import atexit
import os
import sys
from _thread import get_ident

from threadctx._scope import hooks

cdef extern from *:
    """
    static __thread PyObject *tc_this_thread;
    """
    PyObject *tc_this_thread  # borrowed from the interpreter's state for the thread
    PyObject *PyThreadState_GetDict()

cdef dict statuses = {}  # thread identifier -> Status


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Entry:
    pass


@cython.final
cdef class Status:
    """The part of a thread's state that other threads may read."""


@cython.final
@cython.no_gc
cdef class ThreadState:
    def __dealloc__(self):
        global tc_this_thread
        if statuses.get(self.ident) is self.status:
            del statuses[self.ident]
        # At exit and after a fork, Python drops other threads' states from this thread.
        if tc_this_thread == <PyObject *>self:
            try:
                close_all()
            except Exception:
                pass  # a library's own state for this thread may have gone first
            finally:
                tc_this_thread = NULL
                drop_exit_guard(interpreter_exiting=False)
        while self.top is not None:  # not by recursion: there may be thousands
            self.top = self.top.below


cdef PyObject *start_thread_state() except NULL:
    global tc_this_thread
    cdef ThreadState state = ThreadState.__new__(ThreadState)
    state.ident, state.status = get_ident(), Status.__new__(Status)
    state.status.device, state.greenlets = -1, []
    (<dict>PyThreadState_GetDict())["threadctx"] = state
    statuses[state.ident] = state.status
    tc_this_thread = <PyObject *>state
    return tc_this_thread


cdef ThreadState thread_state():
    return <ThreadState>(tc_this_thread if tc_this_thread != NULL else start_thread_state())


cdef Entry top_entry():
    return (<ThreadState>tc_this_thread).top if tc_this_thread != NULL else None


cpdef bint task_is_followed() noexcept:
    if tc_this_thread == NULL:
        return False
    cdef Followed followed = (<ThreadState>tc_this_thread).followed
    return followed.is_running and (followed.task == NULL or followed.task == current_task())


cdef bint in_green_thread() except -1:
    return "greenlet._greenlet" in sys.modules and hooks.in_green_thread()


cdef bint is_ours(Entry entry) except -1:
    """Whether the running code may close it. A green thread may not close its real thread's."""
    return entry is not None and not (entry.shared and in_green_thread())


cdef int notice_imports(ThreadState state) except -1:
    state.imports_seen = version()
    if state.greenlets or not hasattr(sys.modules.get("greenlet"), "settrace"):
        return 0
    cdef Entry entry = state.top
    if not hooks.follow_greenlets():
        while entry is not None:  # these opened earlier, so their greenlet is unknown
            entry.shared, entry = True, entry.below
    return 0


cdef inline void set_top(ThreadState state, Entry entry) noexcept:
    cdef Entry bound = entry
    while bound is not None and bound.ref.index < 0:
        bound = bound.below
    state.status.device = -1 if bound is None else bound.ref.index
    state.top = entry


cdef Entry open_entry(object binding, ContextRef ref, Kind kind):
    cdef Entry entry = Entry.__new__(Entry)
    entry.binding, entry.ref, entry.kind = binding, ref, kind
    reopen_entry(entry)
    return entry


cdef int reopen_entry(Entry entry) except -1:
    """Open an entry that is not open, on any thread. It stays the object that its holder knows."""
    cdef ThreadState state = thread_state()
    cdef ContextRef ref = entry.ref.activate()
    cdef tuple libraries = ref.library_hooks() if ref.context != NULL or ref.on_cpu else ()
    if entry.choices is not None:
        libraries, entry.choices = libraries + entry.choices, None
    if state.imports_seen != version():
        notice_imports(state)
    if ref.context != NULL:
        get_current(&entry.previous)
        push(ref.context)
    entry.ref, entry.below, entry.is_open, entry.shared = ref, state.top, True, False
    entry.task, entry.generation = current_task(), api.generation
    entry.serial = state.opened = state.opened + 1
    entry.depth = len(state.greenlets)
    set_top(state, entry)
    if is_carrying() and not state.is_switching and (entry.kind == BLOCK or entry.kind == CALL):
        carry(entry)
    return enter_libraries(entry, libraries) if libraries else 0


cdef int carry(Entry entry) except -1:
    """Put a scope that has just opened in the ContextVar, for the copies that are made in it."""
    binding = entry.binding if entry.kind == BLOCK else None
    cdef ScopeToken below = get_token()
    if entry.last_token is None or entry.last_token.below is not below:
        entry.last_token = new_token(binding, entry.ref, below)
    entry.token, before = entry.last_token, tc_variables()
    set_token(entry.token)
    entry.variables = None if before is None else (before, tc_variables())
    entry.task = current_task()  # setting a variable may have given the thread its first Context
    return 0


cdef int enter_libraries(Entry entry, tuple libraries) except -1:
    entry.hooks = libraries
    try:
        for hook in libraries:
            enter_hook(entry, <LibraryHook>hook)
        if entry.ref.context != NULL and not entry.ref.primary:
            set_current(entry.ref.context)  # a hook's cudaSetDevice has evicted it
    except BaseException:
        try:
            close_through(entry)
        except Exception:
            pass  # the first error wins
        raise
    return 0


cdef int enter_hook(Entry entry, LibraryHook hook) except -1:
    saved = hook.enter(entry.ref.context, entry.previous)
    entry.entered = hook, saved, entry.entered
    return 0


cdef int close_top(ThreadState state) except -1:
    """Returns UNBALANCED or 0. The stack is restored even if a library's hook raises."""
    cdef Entry entry = state.top
    cdef int faults = 0
    set_top(state, entry.below)
    entry.is_open, entry.hooks = False, None
    if entry.token is not None:
        put_token_back(state, entry)
    if entry.generation != api.generation:
        entry.below = None
        return 0
    error = None
    while entry.entered is not None:
        hook, saved, entry.entered = entry.entered
        try:
            if (<LibraryHook>hook).leave(saved):
                faults = UNBALANCED
        except BaseException as raised:
            error = raised if error is None else error
    cdef CUcontext popped = NULL
    if entry.ref.context != NULL and not pop_to(entry.previous, &popped):
        faults |= repair(popped, entry.ref.context, contexts_below(entry))
    entry.below = None
    if error is not None:
        raise error
    return faults


cdef int put_token_back(ThreadState state, Entry entry) except -1:
    variables, entry.variables = entry.variables, None
    if state.is_switching:
        return 0
    if entry.task == current_task():
        is_unchanged = variables is not None and variables[1] is tc_variables()
        set_token(entry.token.below)
        if is_unchanged:
            tc_restore_variables(variables[0])
    entry.token = None
    return 0


cdef list contexts_below(Entry entry):
    """What was current when each open scope began, back to the last time that nothing was."""
    expected = []
    while entry is not None:
        if entry.ref.context != NULL:
            if entry.previous == NULL:
                break
            expected.append(<uintptr_t>entry.previous)
        entry = entry.below
    expected.reverse()
    return expected


cdef int repair(CUcontext popped, CUcontext slot, list expected) except -1:
    cdef bint at_fault
    try:
        if not expected:
            hooks.before_emptying_stack()
    finally:
        at_fault = rebuild_stack(popped, slot, expected)
    return UNBALANCED if at_fault else 0


cdef int close_through(Entry entry) except -1:
    """Close `entry`, which is this thread's, and any above it. Returns the Faults it mended."""
    cdef ThreadState state = <ThreadState>tc_this_thread
    cdef int faults = 0
    error = None
    while entry.is_open or state.top is not None and state.top.kind == ABANDONED:
        if state.top is not entry:
            if state.top.kind == THREAD:
                faults |= BOUND_INSIDE
            elif state.top.kind == BLOCK or state.top.kind == CALL:
                faults |= LEFT_OPEN
        try:
            faults |= close_top(state)
        except BaseException as raised:
            error = raised if error is None else error
    if error is not None:
        raise error
    return faults


cdef int close_all(bint keep_shared=False) except -1:
    cdef Entry entry = top_entry()
    cdef Entry bottom = None
    while entry is not None and not (keep_shared and entry.shared):
        bottom, entry = entry, entry.below
    return 0 if bottom is None else close_through(bottom)


cdef int clear_stack() except -1:
    """Closes all scopes and pops all contexts. A green thread keeps those of its real thread."""
    if top_entry() is None and peek() == NULL:
        return 0
    if in_green_thread():
        return close_all(keep_shared=True)
    cdef int faults = close_all()
    if peek() != NULL:
        repair(NULL, NULL, [])
    return faults


def unbind_thread():
    clear_stack()


def is_bound():
    """Whether this thread is in a scope on a GPU."""
    return bound_device() >= 0


cpdef int bound_device() noexcept:
    """The GPU of this thread's innermost scope that has one, or -1."""
    return (<ThreadState>tc_this_thread).status.device if tc_this_thread != NULL else -1


def bound_threads():
    """The GPU number of each bound thread, by thread identifier."""
    devices = {ident: (<Status>status).device for ident, status in statuses.copy().items()}
    return {ident: device for ident, device in devices.items() if device >= 0}


def unbind_at_exit():
    hooks.parse_target  # a `__del__` may enter the first scope, when nothing can be imported
    drop_exit_guard(interpreter_exiting=True)
    close_all()


def unbind_first_at_exit():
    """Run before the exit handlers registered so far: pycuda.autoinit's expects its own stack."""
    atexit.unregister(unbind_at_exit)
    atexit.register(unbind_at_exit)


def forget_other_threads():
    # Free-threaded builds may keep the states of threads that did not survive the fork.
    for ident in [ident for ident in statuses if ident != get_ident()]:
        del statuses[ident]


unbind_first_at_exit()
os.register_at_fork(after_in_child=forget_other_threads)
