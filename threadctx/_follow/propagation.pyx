"""Carries a context along with work that is handed to someone else's pool."""

cimport cython
from cpython.ref cimport PyObject
from cpython.version cimport PY_VERSION_HEX

from threadctx._scope.tokens cimport ScopeToken, get_token
from threadctx._scope.calls cimport end_idle, leave_to_idle
from threadctx._scope.contexts cimport ContextRef, ref_of
from threadctx._driver.cuda_api cimport CUcontext, peek
from threadctx._scope.entries cimport (
    ABANDONED, BLOCK, CALL, INHERITED, LEFT_OPEN, THREAD, Entry, ThreadState,
    close_through, in_green_thread, is_ours, open_entry, task_is_followed, thread_state,
)
from threadctx._follow.finalizing cimport unwatch, watch
from threadctx._scope.scope cimport (
    Binding, bind_until_thread_ends, current_ref, leave, open_block, report,
)

from types import GeneratorType

cdef set threads_on = set()
wanted_for_threads = threads_on  # inheritance is on while this holds anything


@cython.final
cdef class Work:
    """A function that a worker calls in its submitter's context."""

    cdef object function
    cdef ContextRef ref
    cdef ScopeToken submitters
    cdef bint inherits, has_initializer
    cdef list lent, blocks  # the Bindings of `with` blocks, outermost first: at first, and now

    def __init__(self, function, pool=None):
        self.function, self.inherits = function, len(threads_on) > 0
        if self.inherits:
            self.ref, self.submitters = current_ref(), get_token()
            self.has_initializer = self.ref is not None and has_initializer(pool)

    def __call__(self, *args, **kwargs):
        cdef ThreadState state = thread_state()
        cdef bint keeps_own = prepare_worker(state, self.has_initializer)
        cdef unsigned long long mark = state.opened
        cdef Entry entry = None
        if self.ref is not None and not keeps_own:
            entry = open_entry(None, self.ref, CALL)
        state.placed, state.placed_for = state.top, self.submitters
        try:
            for binding in self.blocks or ():
                open_block(<Binding>binding)
            result = self.function(*args, **kwargs)
        except BaseException:
            self.finish(state, mark, entry, True)
            raise
        self.finish(state, mark, entry, False)
        return result

    cdef int finish(self, ThreadState state, unsigned long long mark, Entry entry,
                    bint failed) except -1:
        cdef Entry block = None
        state.placed = state.placed_for = None
        if self.blocks is not None or self.inherits and entry is None and state.opened != mark:
            blocks = open_blocks(state, mark)
            if self.blocks is not None:
                self.blocks = [block.binding for block in blocks]
            for block in blocks:
                block.kind = ABANDONED
            if blocks:
                leave(<Entry>blocks[0], failed)
                if self.blocks is None:
                    report(LEFT_OPEN, failed)
        return 0 if entry is None else leave_work(state, entry, failed)

    def take_back(self, tuple args):
        """In the task that lent its blocks: close those that the work left, and open its own."""
        blocks = self.blocks
        for argument in args:  # a server drops a half-sent body, which cleans up where it last ran
            if type(argument) is GeneratorType and argument.gi_frame is None:
                unwatch(<PyObject *>argument)
            elif type(argument) is GeneratorType and self.ref is not None:
                watch(argument, self.ref, blocks)
        if blocks is None or blocks == self.lent:
            return
        cdef ThreadState state = thread_state()
        cdef Py_ssize_t kept = 0
        while kept < min(len(blocks), len(self.lent)) and blocks[kept] is self.lent[kept]:
            kept += 1
        for binding in reversed(self.lent[kept:]):
            if state.top is not None and state.top.binding is binding:
                leave(state.top, False)
        for binding in blocks[kept:]:
            open_block(<Binding>binding)


cdef list open_blocks(ThreadState state, unsigned long long mark):
    """The BLOCK entries on top that opened after `mark`, outermost first."""
    cdef Entry entry = state.top
    blocks = []
    while entry is not None and entry.serial > mark and entry.kind == BLOCK:
        blocks.insert(0, entry)
        entry = entry.below
    return blocks


cdef bint prepare_worker(ThreadState state, bint initialized) except -1:
    """Drop what earlier work or the worker's starter gave it. Returns whether it bound itself."""
    end_idle(state)
    if not state.has_worked:
        state.has_worked = True
        if not in_green_thread():
            note_initial_context(state)
    if state.top is not None and state.top.kind == INHERITED and is_ours(state.top):
        close_through(state.top)
    if state.top is not None and state.top.kind == THREAD and is_ours(state.top):
        return True
    return initialized and state.began_with_context


cdef int note_initial_context(ThreadState state) except -1:
    """Notes whether an initializer chose a GPU in some library's own way."""
    cdef Entry top = state.top
    if top is not None and top.kind == INHERITED:
        if peek() != top.ref.context:
            top.kind = THREAD
    elif top is None or top.kind != THREAD:
        state.began_with_context = peek() != NULL
    return 0


cdef int leave_work(ThreadState state, Entry entry, bint failed) except -1:
    cdef Entry top = state.top
    if top is not None and top.kind == THREAD and top.below is entry:
        # The work called bind_thread(), which means the worker and not just this call.
        top.kind = ABANDONED
        leave(entry, failed)
        bind_until_thread_ends(<Binding>top.binding)
        return 0
    return leave_to_idle(entry, failed)


cdef bint has_initializer(object pool) except -1:
    if PY_VERSION_HEX >= 0x030E0000 and hasattr(pool, "_create_worker_context"):
        return getattr(pool._create_worker_context(), "initializer", None) is not None
    return getattr(pool, "_initializer", None) is not None


def carry(function, pool):
    """Wraps `function` even with no scope, so that the worker drops the last task's context."""
    return function if function is None or type(function) is Work else Work(function, pool)


def lend(function):
    """As `carry`, for a caller that waits. The work may leave its task's blocks, or add to them.

    That is how a generator with a `with` in it can run each step on another thread.
    """
    cdef Work work = Work(function)
    cdef ThreadState state = thread_state()
    cdef Entry entry
    if not work.inherits or not task_is_followed():
        return work
    entries = open_blocks(state, state.followed.mark)
    if entries and state.top.ref.context != NULL and state.top.ref is not work.ref:
        entries = []  # the task has switched device inside the block
    work.lent = work.blocks = [entry.binding for entry in entries]
    for entry in entries:
        if entry.ref.context != NULL:
            work.ref = ref_below(entry)
            break
    return work


cdef ContextRef ref_below(Entry entry):
    cdef CUcontext context = entry.previous
    if entry.below is not None and entry.below.ref.context == context:
        return entry.below.ref
    return ref_of(context) if context != NULL else None
