"""Calls that wait, their queue, and how each gets its outcome."""

cimport cython

from threadctx._serving.locks cimport wait_unless_endless
from threadctx._serving.waking cimport post_all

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
        self.future, self.schedule, self.notify = future, schedule, notify
        self.signal = Signal.__new__(Signal) if future is None and notify is None else None

    cdef int set_call(self, Call call, bint joins) except -1:
        self.call, self.key = call, Key(call.key) if joins and call.key is not None else None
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
        request.call = request.context = request.key = request.function = request.options = None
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
    large requests. Adding and removing take constant time.
    """

    def __init__(self):
        self.groups, self.bulk_groups = OrderedDict(), OrderedDict()

    cdef int add(self, Request request) except -1:
        groups = self.bulk_groups if request.is_bulk else self.groups
        group = request if request.key is None else request.key
        if (members := groups.get(group)) is None:
            members = groups[group] = OrderedDict()
        members[request] = None
        request.group, request.members = group, members
        self.size += 1
        self.bulk += request.is_bulk
        self.limited += request.is_limited
        return 0

    cdef bint remove(self, Request request) except -1:
        """Returns whether it was there."""
        if request.group is None:
            return False
        del request.members[request]
        if not request.members:
            del (self.bulk_groups if request.is_bulk else self.groups)[request.group]
        request.group = request.members = None
        self.size -= 1
        self.bulk -= request.is_bulk
        self.limited -= request.is_limited
        return True

    cdef list everything(self):
        groups = [*self.groups.values(), *self.bulk_groups.values()]
        return [request for members in groups for request in members]
