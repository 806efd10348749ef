cimport cython

from threadctx._scope.tokens cimport ScopeToken
from threadctx._driver.cuda_api cimport CUcontext
from threadctx._scope.contexts cimport ContextRef
from threadctx._scope.library_hooks cimport LibraryHook

cdef enum Kind:
    BLOCK      # a `with` block, which its Binding must find again
    CALL       # lasts for one call, whose caller holds the entry
    THREAD     # bind_thread()
    INHERITED  # what a thread or greenlet began in
    COPIED    # what a task or callback got with its copy of a Context
    IDLE       # keeps a pool's worker bound between tasks
    ABANDONED  # left out of order; goes when those above it have

cdef enum Fault:
    UNBALANCED = 1
    LEFT_OPEN = 2
    BOUND_INSIDE = 4

@cython.final
@cython.no_gc
cdef class Entry:
    cdef Entry below
    cdef Kind kind
    cdef bint is_open
    cdef bint shared  # the thread's own, which stays while its tasks and greenlets switch
    cdef unsigned long long serial  # rises with each entry that the thread opens
    cdef unsigned stray_exits  # its Binding's count of unmatched exits, when it opened
    cdef object binding
    cdef ContextRef ref
    cdef ContextRef switched_to  # while it is paused: what the body had put in its slot
    cdef tuple choices  # likewise: hooks for the devices that the body had chosen, or None
    cdef Py_ssize_t depth  # the number of the thread's `greenlets` when it opened
    cdef CUcontext previous
    cdef unsigned generation
    cdef void *task
    cdef ScopeToken token  # what it has put in the ContextVar of `task`, or None
    cdef ScopeToken last_token  # reused on resuming, so that copies of it still match
    cdef tuple variables  # the Context's before and after `token` was set; see interpreter.h
    cdef tuple hooks
    cdef tuple entered  # the last hook entered, what it saved, and the `entered` before; or None

# The coroutine that is running, if its scopes will pause with it.
cdef struct Followed:
    bint is_running
    void *task
    unsigned long long mark  # its entries have higher serials

@cython.final
cdef class Status:
    cdef int device

@cython.final
@cython.no_gc
cdef class ThreadState:
    cdef Entry top
    cdef Status status
    cdef object ident
    cdef unsigned long long opened  # the latest serial
    cdef Followed followed
    cdef object step  # the innermost Context that has been entered; see _follow/switching.pyx
    cdef bint is_switching  # between Contexts, each of which keeps its variable as it is
    cdef Entry placed  # the top entry when a pool's work began
    cdef ScopeToken placed_for  # the scope of that work's submitter
    cdef void *next_exit  # see Exit in scope.pyx
    cdef unsigned long long imports_seen
    cdef list greenlets  # the PausedScopes of the running one, after those of its parents
    cdef bint has_worked, began_with_context  # as a worker of someone else's pool

cdef ThreadState thread_state()
cdef Entry top_entry()
cdef bint in_green_thread() except -1
cdef bint is_ours(Entry entry) except -1
cpdef bint task_is_followed() noexcept
cdef int notice_imports(ThreadState state) except -1
cdef Entry open_entry(object binding, ContextRef ref, Kind kind)
cdef int reopen_entry(Entry entry) except -1
cdef int carry(Entry entry) except -1
cdef int enter_hook(Entry entry, LibraryHook hook) except -1
cdef int close_top(ThreadState state) except -1
cdef int close_through(Entry entry) except -1
cdef int clear_stack() except -1
cpdef int bound_device() noexcept
