"""Wrappers that no signal handler can interrupt, and that add no frame for Theano to blame."""

cimport cython

from threadctx._serving.locks cimport (
    AccessSet, LockRequest, acquire, begin, new_request, release, this_thread,
)

from types import MethodType


@cython.final
cdef class WithAccess:
    """A function or method that runs under a lock of `access`."""

    cdef object function
    cdef AccessSet access
    cdef dict __dict__

    def __init__(self, function, AccessSet access not None):
        self.function, self.access = function, access

    def __get__(self, instance, owner):
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self):
        return self.__qualname__

    def __call__(self, *args, **kwargs):
        cdef LockRequest request = acquire(self.access)
        try:
            return self.function(*args, **kwargs)
        finally:
            release(request)


cdef class AccessLock:
    """Like threading.RLock, but it takes part in finding endless waits, and in a forked child it
    is free unless the forking thread held it. `access` stands for the same lock.
    """

    cdef readonly AccessSet access
    cdef list requests

    def __cinit__(self):
        self.access, self.requests = AccessSet(exclusive=True), []

    def prepare(self):
        """Runs before each acquisition."""

    def acquire(self, blocking=True, timeout=-1):
        self.prepare()
        cdef LockRequest request = new_request(self.access)
        if not begin(request, timeout if blocking else 0):
            return False
        self.requests.append(request)
        return True

    def release(self):
        cdef LockRequest request = self.requests[-1] if self.requests else None
        if request is None or request.thread != this_thread():
            raise RuntimeError("cannot release un-acquired lock")
        release(self.requests.pop())

    def __enter__(self):
        return self.acquire()

    def __exit__(self, kind, error, traceback):
        self.release()


def call_with(variable, value, function, /, *args, **kwargs):
    """Calls with a ContextVar set."""
    token = variable.set(value)
    try:
        return function(*args, **kwargs)
    finally:
        variable.reset(token)
