"""A thread that a pool owns."""

cimport cython

from threadctx._serving.waking cimport become_worker

import contextvars
import threading
from collections import deque

from threadctx._errors import ThreadCtxError
from threadctx._scope import entries


@cython.final
cdef class Worker:
    """Its thread calls `work(worker, *args)`, with no scope and no context variables."""

    def __init__(self, work, *args):
        self.wake, self.pinned = Signal(), deque()
        args = work, self, *args
        self.thread = threading.Thread(None, run, "threadctx pool", args, daemon=True)
        try:
            self.thread.start()
        except BaseException:
            self.retire()  # in case it has started after all
            raise

    cdef int rouse(self) except -1:
        was_asleep, self.is_asleep = self.is_asleep, False
        return self.wake.post() if was_asleep else 0

    cdef int retire(self) except -1:
        """It ends once it has done what it was given."""
        self.is_retired = True
        return self.wake.post()

    def post(self):
        self.wake.post()

    def sleep(self, double timeout):
        """Until a `post`, or for `timeout` seconds unless that is 0."""
        self.wake.wait(timeout)

    def join(self, timeout=None):
        if self.thread is not threading.current_thread():
            self.thread.join(timeout)


def run(work, *args):
    try:
        entries.unbind_thread()  # it may have inherited a GPU, or an update
    except ThreadCtxError:
        pass  # each call binds for itself, and reports a GPU that has failed
    become_worker()
    contextvars.Context().run(work, *args)
