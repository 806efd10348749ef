"""Locks on sets of variables and replicas, which raise in place of a deadlock.

`_serving/DESIGN.md` has the rules. What runs under `monitor` calls no Python and allocates nothing
that the collector tracks, so no signal handler, finalizer or other thread sees it half done.
"""

cimport cython
from cpython.contextvars cimport get_value
from cpython.exc cimport PyErr_CheckSignals
from cpython.list cimport PyList_GET_ITEM
from cpython.pythread cimport (
    PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock, PyThread_release_lock,
)
from cpython.tuple cimport PyTuple_GET_ITEM

import _thread
import os
import sys
from contextvars import ContextVar
from time import monotonic

from threadctx import _errors as errors

cdef extern from "Python.h":
    """
    static __thread unsigned long long tc_thread_serial;
    """
    unsigned long long tc_thread_serial
    int PyThread_acquire_lock_timed(PyThread_type_lock, long long timeout, int interruptible) nogil
    unsigned long PyThread_get_thread_ident()
    bint PyCFunction_Check(object)
    enum:
        CO_COROUTINE
        CO_ASYNC_GENERATOR

FORKED_IN_UPDATE = (
    "This process was forked while another thread was changing the pool's variables, so they may "
    "be half updated. Set them all again inside `with pool.updating():`, or fork from such a block."
)
FAILED_UPDATE = (
    "An updating() block raised after it had changed the model, which may now be half old and half "
    "new. Set its weights again inside `with pool.updating():`."
)
cdef double FIRST_PATIENCE = 0.05  # seconds for which a waiter holds later arrivals back

# The innermost update that the running code belongs to, and whether a pool has called that code.
current_update = ContextVar("threadctx update", default=None)
called_by_pool = ContextVar("threadctx pool", default=False)

cdef object monitor = object()
cdef dict thread_functions = vars(_thread)
cdef list holders = [], waiters = []
cdef list watches = []  # of ChangeTracker
cdef dict torn = {}  # by id: each variable whose change did not finish, and what to say of that
cdef unsigned long long serials = 0
cdef Py_ssize_t open_updates = 0


cdef unsigned long long this_thread() noexcept:
    """Unlike a thread's identifier, never reused."""
    global tc_thread_serial, serials
    if not tc_thread_serial:
        with cython.critical_section(monitor):
            serials += 1
            tc_thread_serial = serials
    return tc_thread_serial


cdef size_t this_ident() except 0:
    get_ident = thread_functions["get_ident"]  # gevent and eventlet replace it
    return PyThread_get_thread_ident() if PyCFunction_Check(get_ident) else get_ident()


cdef inline size_t address(tuple objects, Py_ssize_t position) noexcept:
    return <size_t>PyTuple_GET_ITEM(objects, position)


@cython.final
cdef class Keys:
    """A set of objects, by identity."""

    def __init__(self, objects):
        self.objects = tuple([each for _, each in sorted({id(o): o for o in objects}.items())])

    cdef bint meets(self, Keys other) noexcept:
        cdef Py_ssize_t mine = len(self.objects), theirs = len(other.objects)
        while mine and theirs:
            if address(self.objects, mine - 1) == address(other.objects, theirs - 1):
                return True
            if address(self.objects, mine - 1) > address(other.objects, theirs - 1):
                mine -= 1
            else:
                theirs -= 1
        return False


@cython.final
cdef class AccessSet:
    """What a lock covers: variables that it `reads` or `changes`, and `scratch` that it must have
    to itself. With `for_pool` it waits for updates. With `overwrites` it needs no old values.
    With `goes_first` it passes waiters, since it is for work that a holder is waiting for.
    One thread at a time has a set that is `exclusive`.
    """

    def __init__(self, reads=(), changes=(), scratch=(), *, for_pool=False, overwrites=False,
                 goes_first=False, exclusive=False):
        self.reads, self.changes, self.scratch = Keys(reads), Keys(changes), Keys(scratch)
        self.writes = Keys(self.changes.objects + self.scratch.objects)
        self.for_pool, self.overwrites, self.goes_first = for_pool, overwrites, goes_first
        self.exclusive, self.has_writes = exclusive, len(self.writes.objects) > 0


cdef AccessSet NOTHING = AccessSet()


cdef class Resource:
    """Something that one thread uses at a time."""


cdef class Job:
    """Work that another thread does, and that this one may wait for."""


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class LockRequest:
    def __dealloc__(self):
        if self.wake != NULL:
            PyThread_free_lock(self.wake)


cdef inline bint clash(AccessSet a, AccessSet b) noexcept:
    if a is b and a.exclusive:
        return True
    return a.writes.meets(b.writes) or a.writes.meets(b.reads) or a.reads.meets(b.writes)


cdef inline bint may_clash(void *holder, AccessSet access) noexcept:
    """Rules most holders out before `clash`, and changes none of their reference counts.

    Changing one is slow when another core has just used that holder.
    """
    return ((<LockRequest>holder).access is access or access.has_writes
            or (<LockRequest>holder).access.has_writes)


cdef bint is_inside(LockRequest request, LockRequest update) noexcept:
    cdef LockRequest outer = request.inside
    while outer is not None and outer is not update:
        outer = outer.inside
    return outer is not None


cdef bint keeps_out(LockRequest holder, LockRequest request) noexcept:
    if holder.is_update:
        return (request.for_pool and clash(holder.access, request.access)
                and not is_inside(request, holder))
    return holder.thread != request.thread and clash(holder.access, request.access)


cdef bint try_to_start(LockRequest request, Py_ssize_t waiters_ahead) noexcept:
    global serials, open_updates
    cdef LockRequest other
    if request.job is not None:
        return False
    for position in range(len(holders)):
        holder = PyList_GET_ITEM(holders, position)
        if may_clash(holder, request.access) and keeps_out(<LockRequest>holder, request):
            return False
    # Those ahead may be waiting for the lock around this one.
    if not request.nested and not request.access.goes_first:
        for position in range(waiters_ahead):
            other = <LockRequest>waiters[position]
            if other.holds_back and clash(other.access, request.access):
                return False
    serials += 1
    request.serial, request.held = serials, True
    open_updates += request.is_update
    holders.append(request)
    return True


cdef void start_waiters() noexcept:
    cdef Py_ssize_t position = 0
    cdef LockRequest request
    while position < len(waiters):
        request = <LockRequest>waiters[position]
        if try_to_start(request, position):
            del waiters[position]
            PyThread_release_lock(request.wake)
        else:
            position += 1


cdef bint is_nested(LockRequest request) noexcept:
    cdef LockRequest holder
    for holder in holders:
        if is_held_up_by(holder, request):
            return True
    return False


cdef bint keeps_any_out(LockRequest request) noexcept:
    """If not, it can hold up only a wait for a job, and that wait is the one to give up."""
    cdef LockRequest holder
    for holder in holders:
        if is_held_up_by(holder, request) and (
                holder.access.exclusive or holder.access.has_writes or holder.access.reads.objects):
            return True
    return False


cdef inline bint is_held_up_by(LockRequest holder, LockRequest waiter) noexcept:
    """Whether `holder` cannot end while `waiter` waits."""
    is_same = holder.thread == waiter.thread if waiter.job is None else holder.ident == waiter.ident
    return holder.tied_to_thread and is_same or holder.is_update and is_inside(waiter, holder)


cdef bint is_held_up(LockRequest holder) noexcept:
    cdef LockRequest waiter
    for waiter in waiters:
        if waiter.stuck and is_held_up_by(holder, waiter):
            return True
    return False


cdef bint is_taken_for_good(Resource resource) noexcept:
    cdef LockRequest waiter
    for waiter in waiters:
        if waiter.stuck and waiter.ident in (resource.holder, resource.assignee):
            return True
    return False


cdef bint has_no_hope(LockRequest request) noexcept:
    cdef LockRequest holder
    cdef list options
    if request.job is None:
        for holder in holders:
            if keeps_out(holder, request) and is_held_up(holder):
                return True
        return False
    options = request.job.options
    if not options:
        return False
    for resource in options:
        if not is_taken_for_good(<Resource>resource):
            return False
    return True


cdef bint must_give_up(LockRequest request) noexcept:
    """Takes every waiter for stuck, then clears each one that has a way forward."""
    cdef LockRequest waiter
    cdef bint cleared = True
    for waiter in waiters:
        waiter.stuck = not waiter.may_give_up
    while cleared and request.stuck:
        cleared = False
        for waiter in waiters:
            if waiter.stuck and not has_no_hope(waiter):
                waiter.stuck, cleared = False, True
    request.may_give_up |= request.stuck  # so that the others in the cycle go on waiting
    return request.stuck


cdef LockRequest new_request(AccessSet access):
    cdef LockRequest request = LockRequest.__new__(LockRequest)
    request.access, request.tied_to_thread = access, True
    request.thread, request.ident = this_thread(), this_ident()
    request.for_pool = access.for_pool or get_value(called_by_pool)
    if open_updates:
        request.inside = get_value(current_update)
    return request


cdef bint holds_any_lock(size_t ident) noexcept:
    with cython.critical_section(monitor):
        for position in range(len(holders)):
            if (<LockRequest>PyList_GET_ITEM(holders, position)).ident == ident:
                return True
    return False


cdef bint holds(AccessSet access) except -1:
    """Whether the running code has a lock, or is in an update, that a user of `access` may have to
    wait for, or behind.
    """
    cdef LockRequest holder, here
    if access is None or not (open_updates or holds_any_lock(this_ident())):
        return False
    here = new_request(access)
    with cython.critical_section(monitor):
        for holder in holders:
            is_ours = is_inside(here, holder) if holder.is_update else holder.ident == here.ident
            if is_ours and (clash(holder.access, access)
                            or holder.access.reads.meets(access.reads)):
                return True
    return False


cdef LockRequest acquire(AccessSet access):
    cdef LockRequest request = new_request(access)
    begin(request, -1)
    return request


cpdef bint wait_unless_endless(Job job, wait) except -1:
    """Calls `wait(seconds)` until that returns true, and raises if the job could never end.

    Returns False at once if this thread holds nothing, since it is then part of no deadlock.
    """
    cdef LockRequest request = new_request(NOTHING)
    cdef bint is_endless = False
    request.job = job
    with cython.critical_section(monitor):
        if not is_nested(request):
            return False
        waiters.append(request)
    try:
        while not wait(FIRST_PATIENCE):
            with cython.critical_section(monitor):
                is_endless = must_give_up(request)
            if is_endless:
                raise errors.ThreadCtxError(errors.ENDLESS_WAIT)
    finally:
        release(request)
    return True


cdef bint begin(LockRequest request, double timeout) except -1:
    cdef bint started
    with cython.critical_section(monitor):
        if request.inside is not None:
            note_updates_so_far(request.inside)
        request.nested = len(waiters) and is_nested(request)
        started = try_to_start(request, len(waiters))
    if not started and (timeout == 0 or not wait(request, timeout)):
        return False
    if torn and request.for_pool and not request.access.overwrites and not is_inside_update():
        for variable in request.access.reads.objects + request.access.changes.objects:
            if (mark := torn.get(id(variable))) is not None:
                release(request)
                raise errors.ThreadCtxError(mark[1])
    return True


cdef bint wait(LockRequest request, double timeout) except -1:
    cdef bint hopeless, started = False
    request.wake = PyThread_allocate_lock()
    if request.wake == NULL:
        raise MemoryError
    PyThread_acquire_lock(request.wake, 0)
    request.holds_back, request.may_give_up = True, timeout > 0
    try:
        with cython.critical_section(monitor):
            request.nested = is_nested(request)
            hopeless = False
            if not try_to_start(request, len(waiters)):
                waiters.append(request)
                hopeless = keeps_any_out(request) and must_give_up(request)
        if hopeless:
            raise errors.ThreadCtxError(errors.ENDLESS_WAIT)
        started = sleep_until_started(request, timeout)
    finally:
        if not started:
            release(request)
    return started


cdef bint sleep_until_started(LockRequest request, double timeout) except -1:
    """Holds later arrivals back in rounds. In between, it lets them pass a long holder that it must
    wait for anyway, and which may be waiting for one of them by some means that we cannot see.
    """
    cdef double patience = FIRST_PATIENCE, now = monotonic()
    cdef double round_ends = now + patience, deadline = now + timeout
    cdef unsigned long long round_began = serials
    cdef long long microseconds
    while not request.held:
        if timeout > 0 and now >= deadline:
            return False
        microseconds = <long long>(1e6 * FIRST_PATIENCE)
        if timeout > 0:
            microseconds = min(microseconds, <long long>(1e6 * (deadline - now)) + 1)
        with nogil:
            PyThread_acquire_lock_timed(request.wake, microseconds, 1)
        PyErr_CheckSignals()
        now = monotonic()
        with cython.critical_section(monitor):
            if request.holds_back and now >= round_ends:
                request.holds_back = False
                start_waiters()
            elif not request.holds_back and not is_kept_out_since(request, round_began):
                patience *= 4
                request.holds_back, round_began, round_ends = True, serials, now + patience
    return True


cdef bint is_kept_out_since(LockRequest request, unsigned long long serial) noexcept:
    cdef LockRequest holder
    for holder in holders:
        if holder.serial <= serial and keeps_out(holder, request):
            return True
    return False


cdef void release(LockRequest request) noexcept:
    """Releases a lock, or ends the wait for one. Doing it again does nothing."""
    if torn and request.held and request.access.overwrites and not request.is_update:
        for variable in request.access.changes.objects:
            if torn.get(id(variable), (None, None))[1] is FORKED_IN_UPDATE:
                torn.pop(id(variable), None)
    with cython.critical_section(monitor):
        withdraw(request)
        if waiters:
            start_waiters()


cdef void withdraw(LockRequest request) noexcept:
    global open_updates
    cdef LockRequest other
    cdef list queue = holders if request.held else waiters
    if request.held:
        request.held = False
        open_updates -= request.is_update
        if request.access.has_writes:
            note_changes(request.access)
        if open_updates and (request.has_changed or not request.is_update):
            for other in holders:
                other.has_changed |= request.access.changes.meets(other.access.changes)
    for position in range(len(queue) - 1, -1, -1):
        if PyList_GET_ITEM(queue, position) == <void *>request:
            del queue[position]
            break


cdef void note_changes(AccessSet access) noexcept:
    cdef ChangeTracker watch
    cdef tuple changed = access.changes.objects, watched
    cdef Py_ssize_t position, other
    for watch in watches:
        watched, other = watch.variables.objects, 0
        for position in range(len(watched)):
            while other < len(changed) and address(changed, other) < address(watched, position):
                other += 1
            if other == len(changed):
                break
            if address(changed, other) == address(watched, position):
                watch.marks[position] = True
                watch.any = True


cdef void note_updates_so_far(LockRequest update) noexcept:
    """The body of an update may have written to its variables by any means."""
    while update is not None:
        if update.held:
            note_changes(update.access)
        update = update.inside


@cython.final
cdef class ChangeTracker:
    """Notes which of `variables` change under a lock, until it is closed."""

    cdef Keys variables
    cdef list marks
    cdef readonly bint any

    def __init__(self, variables):
        self.variables = Keys(variables)
        self.marks = [False] * len(self.variables.objects)
        watches.append(self)

    def catch_up(self, refresh):
        """Calls `refresh(variable)` for each changed one. Hold a lock that reads them all."""
        for position, variable in enumerate(self.variables.objects):
            if self.marks[position]:
                refresh(variable)
                self.marks[position] = False
        self.any = True in self.marks

    def clear(self):
        self.marks, self.any = [False] * len(self.marks), False

    def close(self):
        with cython.critical_section(monitor):
            watches.remove(self)


def call_with_access(AccessSet access not None, function, /, *args, **kwargs):
    cdef LockRequest request = acquire(access)
    try:
        return function(*args, **kwargs)
    finally:
        release(request)


def call_if_free(AccessSet access not None, function, /):
    """Returns whether it called the function, which it does only if the lock is free."""
    cdef LockRequest request = new_request(access)
    if not begin(request, 0):
        return False
    try:
        function()
    finally:
        release(request)
    return True


cpdef bint is_inside_update() except -1:
    cdef LockRequest update = get_value(current_update) if open_updates else None
    while update is not None and not update.held:
        update = update.inside
    return update is not None


cdef bint shares_its_thread():
    """Whether the caller is a coroutine or a greenlet, which can resume on this thread alone."""
    frame = sys._getframe()
    while frame is not None and not frame.f_code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
        frame = frame.f_back
    return frame is not None or "greenlet" in sys.modules


@cython.no_gc_clear
cdef class Update:
    """A `with` block that has what it names to itself. Any thread may end it.

    It ends when it is dropped too, since Python can skip `__exit__` when a signal comes. If it
    raises after a change, pools refuse its variables until another update has succeeded.
    """

    cdef readonly AccessSet access
    cdef list requests

    def __init__(self, AccessSet access not None):
        self.access, self.requests = access, []

    def __enter__(self):
        cdef LockRequest request = new_request(self.access)
        while request.inside is not None and not request.inside.held:
            request.inside = request.inside.inside
        request.is_update, request.tied_to_thread = True, shares_its_thread()
        begin(request, -1)
        self.requests.append(request)
        current_update.set(request)  # never reset: an update that has ended counts for nothing

    def __exit__(self, kind, error, traceback):
        cdef LockRequest request = self.requests.pop()
        try:
            if kind is None or kind is GeneratorExit:
                for variable in self.access.changes.objects if torn else ():
                    torn.pop(id(variable), None)
            elif request.has_changed or self.has_changed():
                mark_torn(self.access, FAILED_UPDATE)
        finally:
            end_update(request)

    def has_changed(self):
        """Whether the block has changed anything that it took no lock for."""
        return False

    def __dealloc__(self):
        while self.requests:
            end_update(self.requests.pop())


cdef void end_update(LockRequest request) noexcept:
    release(request)
    request.access = None  # `current_update` keeps the request, but must not keep the weights


cdef int mark_torn(AccessSet access, str message) except -1:
    torn.update({id(variable): (variable, message) for variable in access.changes.objects})
    return 0


def forget_lost_threads():
    cdef LockRequest request, here = new_request(AccessSet())
    for request in waiters + holders:
        if request.thread != here.thread and not is_inside(here, request):
            if request.held:
                mark_torn(request.access, FORKED_IN_UPDATE)
            withdraw(request)


os.register_at_fork(after_in_child=forget_lost_threads)
