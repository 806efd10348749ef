"""Calls that wait, their queue, and how each gets its outcome."""

cimport cython

from threadctx._serving.locks cimport wait_unless_endless

from collections import OrderedDict
from contextvars import copy_context
from time import monotonic


@cython.final
cdef class Request(Job):
    """It is answered through `future`, or by having an event loop's `schedule` call `notify`."""

    def __init__(self, call, future=None, schedule=None, notify=None):
        self.call, self.rows, self.context = call, call.rows, copy_context()
        self.future, self.schedule, self.notify = future, schedule, notify
        self.signal = Signal() if future is None and notify is None else None

    cdef int set_key(self, key) except -1:
        self.key = None if key is None else Key(key)
        return 0

    def result(self):
        """Gives the outcome away, so that a handled error keeps nothing alive."""
        if not self.is_done and not wait_unless_endless(self, (<object>self.signal).wait):
            self.signal.wait(0)
        value, error = self.value, self.error
        self.value = self.error = None
        if error is not None:
            raise error
        return value


cdef int deliver(list requests) except -1:
    """Each event loop is woken once, since waking it gives up the GIL."""
    cdef Request request
    cdef dict by_loop = {}
    for request in requests:
        request.is_done, request.call, request.context, request.key = True, None, None, None
        if request.signal is not None:
            request.signal.post()
        elif request.notify is not None:
            by_loop.setdefault(request.schedule, []).append(request.notify)
            request.schedule = request.notify = None
        else:
            future, value, error = request.future, request.value, request.error
            request.future = request.value = request.error = None
            future._resolve(value, error)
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

    The group to be served next comes first. Adding and removing take constant time.
    """

    def __init__(self):
        self.groups = OrderedDict()

    cdef int add(self, Request request) except -1:
        group = request if request.key is None else request.key
        if (members := self.groups.get(group)) is None:
            members = self.groups[group] = OrderedDict()
        members[request] = None
        request.group, request.members, request.arrived = group, members, monotonic()
        self.size += 1
        return 0

    cdef bint remove(self, Request request) except -1:
        """Returns whether it was there."""
        if request.group is None:
            return False
        del request.members[request]
        if not request.members:
            del self.groups[request.group]
        request.group = request.members = None
        self.size -= 1
        return True
