"""Runs the tracer's own code unseen by its profile function, which would double a trace's time."""

cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX < 0x030B0000
    #define PyThreadState_EnterTracing(state) ((state)->tracing++)
    #define PyThreadState_LeaveTracing(state) ((state)->tracing--)
    #endif
    """
    ctypedef struct PyThreadState
    PyThreadState *PyThreadState_Get()
    void PyThreadState_EnterTracing(PyThreadState *)
    void PyThreadState_LeaveTracing(PyThreadState *)


def call_unwatched(function, /, *args):
    PyThreadState_EnterTracing(PyThreadState_Get())
    try:
        return function(*args)
    finally:
        PyThreadState_LeaveTracing(PyThreadState_Get())
