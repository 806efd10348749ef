"""Calls that wait, their queue, and how each gets its outcome."""

cimport cython

from threadctx._serving.locks cimport wait_unless_endless
from threadctx._serving.waking cimport now, post_all

from collections import OrderedDict
from contextvars import copy_context


cdef class Call:
    """One caller's arguments, in a back end's own subclass.

    Calls may be joined if their keys are equal, up to `max_rows` if that is set. With no key,
    `skip_reason` says why. Those of one `family` differ only in the length that they are padded to,
    which is their `bucket`. A call that `is_raw` must be preprocessed first, and one that does not
    use a replica takes its own locks and is counted by its back end.
    """

    def __cinit__(self):
        self.rows, self.uses_replica = 1, True


@cython.final
cdef class Request(Job):
    """It is answered through `future`, or by having an event loop's `schedule` call `notify`."""

    def __init__(self, Call call not None, future=None, schedule=None, notify=None):
        self.call, self.context, self.is_limited = call, copy_context(), True
        self.future, self.schedule, self.notify, self.count = future, schedule, notify, 1
        self.signal = Signal.__new__(Signal) if future is None and notify is None else None

    cdef int set_call(self, Call call, bint joins) except -1:
        self.call, self.key = call, Key(call.key) if joins and call.key is not None else None
        self.item = None
        return 0

    def fold(self, list items):
        """Makes it stand for these later items too, so that they cost nothing until its turn.

        Returns a list of itself to submit, which then gains a request for each.
        """
        self.folded, self.count, self.is_bulk = items, 1 + len(items), True
        return [self]

    cdef list unfold(self):
        cdef Request request
        self.siblings = [self]
        for item in self.folded:
            request = Request(self.call, None, self.schedule, self.notify)
            request.item, request.key, request.context = (item,), self.key, self.context.copy()
            request.arrived, request.options = self.arrived, self.options
            request.streams, request.siblings = self.streams, self.siblings
            request.is_bulk = request.is_submitted = request.has_waited = True
            self.siblings.append(request)
        self.unfolded += self.siblings[1:]
        self.folded, self.unfolded, self.count = None, None, 1
        return self.siblings

    cdef Call own_call(self):
        return self.call if self.item is None else self.call.with_item(*self.item)

    cdef int forget(self) except -1:
        self.call = self.context = self.key = self.function = self.options = None
        self.item = self.folded = self.unfolded = self.siblings = None
        return 0

    def result(self):
        """Gives the outcome away, so that a handled error keeps nothing alive."""
        while self.streams and not self.is_done and not self.signal.wait(1):
            self.streams.check_wait()
        if not self.is_done and not wait_unless_endless(self, (<object>self.signal).wait):
            self.signal.wait_in_turn()
        value, error = self.value, self.error
        self.value = self.error = None
        if error is not None:
            raise error
        return value


cdef int deliver(list requests) except -1:
    """Each event loop is woken once, since waking it gives up the GIL."""
    cdef Request request
    cdef dict by_loop = {}
    cdef list signals = []
    for request in requests:
        request.forget()
        request.is_done = True
        if request.signal is not None:
            signals.append(request.signal)
        elif request.notify is not None:
            by_loop.setdefault(request.schedule, []).append(request.notify)
            request.schedule = request.notify = None
        else:
            future, value, error = request.future, request.value, request.error
            request.future = request.value = request.error = None
            future._resolve(value, error)
    post_all(signals)
    for schedule, notices in by_loop.items():
        try:
            schedule(call_each, notices)
        except RuntimeError:
            pass  # the loop has closed
    return 0


def call_each(list functions):
    for function in functions:
        function()


@cython.final
cdef class Key:
    """A call's key, hashed once. Hashing can run Python code, and so a signal handler."""

    cdef object value
    cdef Py_hash_t hash

    def __init__(self, value):
        self.value, self.hash = value, hash(value)

    def __hash__(self):
        return self.hash

    def __eq__(self, other):
        return type(other) is Key and self.value == (<Key>other).value


@cython.final
cdef class Queue:
    """`groups` has the requests that can be joined together, oldest first, in an ordered dict.

    The group to be served next comes first. `bulk_groups` is the same for the items of `map` and of
    large requests. `by_age` has those that can be late. Adding and removing take constant time.
    """

    def __init__(self, double timeout):
        self.timeout = timeout
        self.groups, self.bulk_groups, self.by_age = OrderedDict(), OrderedDict(), OrderedDict()

    cdef int add(self, Request request) except -1:
        groups = self.bulk_groups if request.is_bulk else self.groups
        group = request if request.key is None else request.key
        if (members := groups.get(group)) is None:
            members = groups[group] = OrderedDict()
        members[request] = None
        if request.is_limited and self.timeout:
            self.by_age[request] = None
        request.group, request.members, request.queued = group, members, now()
        self.size += request.count
        self.bulk += request.count * request.is_bulk
        self.limited += request.count * request.is_limited
        return 0

    cdef int remove(self, Request request) except -1:
        del request.members[request]
        if self.timeout:
            self.by_age.pop(request, None)
        if not request.members:
            del (self.bulk_groups if request.is_bulk else self.groups)[request.group]
        request.group = request.members = None
        self.size -= request.count
        self.bulk -= request.count * request.is_bulk
        self.limited -= request.count * request.is_limited
        return 0

    cdef int unfold(self, Request first) except -1:
        """Puts a request for each of its items at the head of its group."""
        cdef Request request
        for request in reversed(first.unfold()):
            request.group, request.members, request.queued = first.group, first.members, now()
            request.members[request] = None
            request.members.move_to_end(request, last=False)
            if self.timeout:
                self.by_age[request] = None
        return 0

    cdef list first_late(self):
        """A request that has waited too long, with its siblings, unless any of them has started."""
        cdef Request request
        while self.by_age and now() - (<Request>next(iter(self.by_age))).queued >= self.timeout:
            request = self.by_age.popitem(last=False)[0]
            whole = [request] if request.siblings is None else request.siblings
            if whole and not any_being_preprocessed(whole):
                return [request for request in whole if request.group is not None]
        return []

    cdef list everything(self):
        groups = [*self.groups.values(), *self.bulk_groups.values()]
        return [request for members in groups for request in members]


cdef bint any_being_preprocessed(list unstarted) except -1:
    """Such a request has not ended, though no queue has it. It will be back in one."""
    cdef Request request
    for request in unstarted:
        if request.group is None and request.call is not None:
            return True
    return False
