"""Hands Python the events that `src/watch/listener.c` noted inside the driver."""

from libc.stdint cimport uint32_t, uintptr_t
from libc.stdlib cimport free

cdef extern from "listener.h" nogil:
    void tc_on_cupti_event(void *, int, uint32_t, const void *)
    void tc_listen(void (*deliver)() noexcept nogil)
    void tc_wait_for_delivery()
    void tc_count_fork(int change)
    char *tc_take_events()
    const char *tc_start_event()
    void tc_locate(void *address, const char **file, const char **function)

CALLBACK = <uintptr_t>tc_on_cupti_event

cdef list receivers = [None]


cdef void deliver() noexcept with gil:
    receivers[0]()


def listen(receiver):
    """Until a fork or `close()`, `receiver()` is called on a new thread after each event."""
    receivers[0] = receiver
    with nogil:
        tc_listen(deliver)


def close():
    """After this the interpreter may end, whatever other threads do in the driver."""
    with nogil:
        tc_listen(NULL)
        tc_wait_for_delivery()


def before_fork():
    """A child would inherit, locked for ever, whatever a starting or ending courier held."""
    with nogil:
        tc_count_fork(1)
        tc_wait_for_delivery()


def after_fork_in_parent():
    with nogil:
        tc_count_fork(-1)


def take():
    """The events since the last call, oldest first."""
    cdef char *events = tc_take_events()
    try:
        return events.splitlines() if events else []
    finally:
        free(events)


def start_of_cuda():
    """Who started CUDA, here or before a fork; None if that was not seen."""
    cdef const char *event = tc_start_event()
    return <bytes>event if event else None


def locate(uintptr_t return_address):
    cdef const char *file
    cdef const char *function
    with nogil:
        tc_locate(<void *>return_address, &file, &function)
    return file, function
