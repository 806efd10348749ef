"""Scopes that pause with their code: a task, a generator, a response or a greenlet."""

from threadctx._driver.cuda_api cimport CUcontext, api, peek, set_current
from threadctx._scope.contexts cimport ref_of
from threadctx._scope.entries cimport (
    ABANDONED, CALL, INHERITED, close_through, close_top, reopen_entry, thread_state, top_entry,
)
from threadctx._scope.library_hooks cimport LibraryHook
from threadctx._scope.scope cimport Binding, current_ref, report


cdef class PausedScopes:
    """Scopes that are closed for now. With a `binding`, it begins with one on that."""

    def __init__(self, Binding binding=None):
        self.entries = [] if binding is None else [unopened(binding._ref, CALL)]

    cdef int resume(self, ThreadState state) except -1:
        """Opens them all on this thread, or else none."""
        cdef unsigned long long mark = state.opened
        try:
            for entry in reversed(self.entries):
                resume_entry(<Entry>entry)
        except BaseException:
            PausedScopes().pause(state, mark, True)
            raise
        self.entries = []
        return 0

    cdef int pause(self, ThreadState state, unsigned long long mark, bint body_raised) except -1:
        """Closes the scopes that opened after `mark`, and keeps them. The first error wins."""
        cdef int faults = 0
        error = None
        while has_opened(state, mark):
            self.entries.append(state.top)
            try:
                faults |= pause_top(state)
            except BaseException as raised:
                error = raised if error is None else error
        if state.top is not None and state.top.kind == ABANDONED:
            faults |= close_through(state.top)
        if error is not None and not (body_raised and isinstance(error, Exception)):
            raise error
        return report(faults, body_raised) if faults else 0

    def call(self, function, /, *args):
        """The scopes are open only during the call, as are the blocks that it leaves open."""
        cdef ThreadState state = thread_state()
        cdef unsigned long long mark = state.opened
        self.resume(state)
        try:
            result = function(*args)
        except BaseException:
            self.pause(state, mark, True)
            raise
        self.pause(state, mark, False)
        return result


cdef ContextRef scope_ref():
    """The context for a new task or greenlet, or None if the thread's own binding will do."""
    cdef Entry top = top_entry()
    return None if top is None or top.shared or top.generation != api.generation else current_ref()


cdef Entry unopened(ContextRef ref, Kind kind):
    cdef Entry entry = Entry.__new__(Entry)
    entry.ref, entry.kind, entry.serial = ref, kind, 1
    return entry


cdef bint has_opened(ThreadState state, unsigned long long mark) noexcept:
    """Whether the top entry opened after `mark`, and not in a parent of the running greenlet."""
    return (state.top is not None and state.top.serial > mark and not state.top.shared
            and state.top.depth >= len(state.greenlets))


cdef int pause_top(ThreadState state) except -1:
    cdef Entry entry = state.top
    cdef CUcontext current = NULL
    cdef int faults
    entry.switched_to = None
    try:
        if entry.ref.context != NULL:
            current = peek()
        for hook in entry.hooks or ():
            if (choice := (<LibraryHook>hook).keep_choice()) is not None:
                entry.choices = (*(entry.choices or ()), choice)
    finally:
        faults = close_top(state)
    if not faults and current != NULL and current != entry.ref.context:
        entry.switched_to = ref_of(current)
    return faults


cdef int resume_entry(Entry entry) except -1:
    reopen_entry(entry)
    if entry.switched_to is not None:
        context, entry.switched_to = entry.switched_to, None
        set_current((<ContextRef>context).activate().context)
    return 0


def scopes_for_new_greenlet():
    cdef ContextRef ref = scope_ref()
    if ref is None:
        return None
    cdef PausedScopes scopes = PausedScopes()
    scopes.entries.append(unopened(ref, INHERITED))
    return scopes


def start_greenlet_scopes(PausedScopes first):
    """What is open on this thread now belongs to the greenlet that has `first`."""
    cdef ThreadState state = thread_state()
    cdef Entry entry = state.top
    state.greenlets.append(first)
    while entry is not None:
        entry.depth, entry = 1, entry.below


def swap_greenlet_scopes(list arriving):
    """`arriving` has the PausedScopes of a greenlet, after those of the parents that it runs in."""
    cdef ThreadState state = thread_state()
    cdef list running = state.greenlets
    cdef PausedScopes scopes = running[-1]
    scopes.followed, scopes.step = state.followed, state.step
    state.followed.is_running, state.step, state.is_switching = False, None, True
    while running != arriving[:len(running)]:
        pause_greenlet(state, running[-1])
        running.pop()
    for scopes in arriving[len(running):]:
        running.append(scopes)
        resume_greenlet(state, scopes)
    scopes = running[-1]
    state.followed, state.step, scopes.step = scopes.followed, scopes.step, None
    state.is_switching = False


# These two print their errors: greenlet would drop a trace function that raised.
cdef void pause_greenlet(ThreadState state, PausedScopes scopes) noexcept:
    scopes.pause(state, 0, False)


cdef void resume_greenlet(ThreadState state, PausedScopes scopes) noexcept:
    cdef Entry entry
    entries, scopes.entries = scopes.entries, []
    for entry in reversed(entries):
        serial, task = entry.serial, entry.task
        resume_entry(entry)
        # Calls that are open in the greenlet compare serials, and a parent has another Context.
        entry.serial, entry.task = serial, task
