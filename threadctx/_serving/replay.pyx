"""Finds the recording that fits a call's arguments, and launches it with one release of the GIL."""

cimport cython
from cpython.buffer cimport (
    PyBUF_RECORDS_RO, PyBuffer_IsContiguous, PyBuffer_Release, PyObject_CheckBuffer,
    PyObject_GetBuffer,
)
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp, memcpy, strcmp

from threadctx._core.cuda_api cimport (
    CUDA_ERROR_NOT_READY, CUDA_SUCCESS, CUcontext, CUgraph, CUresult, CUstream, api, check,
    ensure_ready,
)
from threadctx._serving.waking cimport after_gil, before_gil, dropped_gil

cdef enum:
    CAPACITY = 128

MOST_ARGUMENTS = CAPACITY
MISSED, FLAGGED = object(), object()
cdef object missed = MISSED, flagged = FLAGGED


@cython.final
cdef class Argument:
    """What a recording takes in one position: an array laid out like `array`.

    If it is `fed`, each launch copies it there. Otherwise it must hold the same bytes, or be an int
    that is equal to `integer`.
    """

    cdef Py_buffer view
    cdef object kind, integer
    cdef bint fed

    def __init__(self, array, bint fed, integer=None):
        PyObject_GetBuffer(array, &self.view, PyBUF_RECORDS_RO)
        self.kind, self.fed, self.integer = type(array), fed, integer

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    cdef bint takes(self, value, Py_buffer *given) except -1:
        if given.buf == NULL:
            return type(value) is int and value == self.integer
        if type(value) is not self.kind or given.ndim != self.view.ndim:
            return False
        for axis in range(given.ndim):
            if given.shape[axis] != self.view.shape[axis]:
                return False
        return (not strcmp(given.format, self.view.format)
                and (self.fed or not memcmp(given.buf, self.view.buf, given.len)))


@cython.final
cdef class Replay:
    """A graph that is ready to launch. `handles` has its context, its stream, itself, and the
    address of a flag that its kernels may set. Each launch returns a copy of each of `outputs`.

    It holds only while, in each of the pairs of cells in `same`, both have the same object.
    """

    cdef CUcontext context
    cdef CUstream stream
    cdef CUgraph graph
    cdef int *flag
    cdef tuple arguments, outputs, same
    cdef readonly object owner

    def __init__(self, handles, arguments, outputs, same, owner):
        context, stream, graph, flag = handles
        self.context, self.stream = <CUcontext><uintptr_t>context, <CUstream><uintptr_t>stream
        self.graph, self.flag = <CUgraph><uintptr_t>graph, <int *><uintptr_t>flag
        self.arguments, self.outputs, self.same = tuple(arguments), tuple(outputs), tuple(same)
        self.owner = owner

    cdef bint takes(self, tuple args, Py_buffer *views) except -1:
        if len(args) != len(self.arguments):
            return False
        for position in range(len(args)):
            if not (<Argument>self.arguments[position]).takes(args[position], &views[position]):
                return False
        return all_same(self.same)

    cdef object launch(self, Py_buffer *views, CUstream after):
        cdef void *places[CAPACITY]
        cdef Py_ssize_t position, count = len(self.arguments)
        cdef Argument argument
        cdef CUresult result
        cdef CUcontext popped
        for position, argument in enumerate(self.arguments):
            places[position] = argument.view.buf if argument.fed else NULL
        ensure_ready()
        check(api.cuCtxPushCurrent(self.context), "cuCtxPushCurrent")
        with nogil:
            dropped_gil()
            for position in range(count):
                if places[position] != NULL:
                    memcpy(places[position], views[position].buf, views[position].len)
            result = self.start(after)
            has_reserved = before_gil()
        after_gil(has_reserved)
        api.cuCtxPopCurrent(&popped)
        check(result, "cuGraphLaunch")
        if self.flag[0]:
            self.flag[0] = 0
            return flagged
        return [output.copy("K") for output in self.outputs]

    cdef CUresult start(self, CUstream after) noexcept nogil:
        cdef CUresult result = api.cuStreamQuery(after)
        if result == CUDA_ERROR_NOT_READY:
            result = api.cuStreamSynchronize(after)
        if result == CUDA_SUCCESS:
            result = api.cuGraphLaunch(self.graph, self.stream)
        return api.cuStreamSynchronize(self.stream) if result == CUDA_SUCCESS else result


def wait_for(uintptr_t stream):
    """Waits for a stream as a launch does, for the sake of other threads that are replaying."""
    cdef CUresult result
    ensure_ready()
    result = api.cuStreamQuery(<CUstream>stream)
    if result == CUDA_ERROR_NOT_READY:
        with nogil:
            dropped_gil()
            result = api.cuStreamSynchronize(<CUstream>stream)
            has_reserved = before_gil()
        after_gil(has_reserved)
    check(result, "cuStreamSynchronize")


cdef bint all_same(tuple pairs) except -1:
    for pair in pairs:
        if (<list>(<tuple>pair)[0])[0] is not (<list>(<tuple>pair)[1])[0]:
            return False
    return True


@cython.final
cdef class Replays:
    """One function's recordings on one copy, the most recently used first.

    A launch waits for the stream `after`. None holds once they are `stale`, or while the pairs of
    cells in `same` differ. The values of `hidden` cells count as further arguments.
    """

    cdef readonly list recent
    cdef public bint stale
    cdef public unsigned long long launched
    cdef tuple same, hidden
    cdef CUstream after

    def __init__(self, uintptr_t after, same, hidden):
        self.recent, self.after = [], <CUstream>after
        self.same, self.hidden = tuple(same), tuple(hidden)

    def play(self, tuple args):
        """The list of outputs, MISSED if no recording fits, or FLAGGED if a kernel complained."""
        cdef Py_buffer views[CAPACITY]
        cdef Py_ssize_t viewed = 0, position
        cdef Replay replay
        if self.hidden:
            args += tuple([cell[0] for cell in self.hidden])
        if self.stale or not self.recent or len(args) > CAPACITY or not all_same(self.same):
            return missed
        try:
            for value in args:
                views[viewed].buf = NULL
                if type(value) is not int and not view(value, &views[viewed]):
                    return missed
                viewed += 1
            for position in range(len(self.recent)):
                replay = <Replay>self.recent[position]
                if replay.takes(args, views):
                    if position:
                        self.recent.insert(0, self.recent.pop(position))
                    outputs = replay.launch(views, self.after)
                    self.launched += outputs is not flagged
                    return outputs
            return missed
        finally:
            for position in range(viewed):
                if views[position].buf != NULL:
                    PyBuffer_Release(&views[position])


cdef bint view(value, Py_buffer *result) except -1:
    if not PyObject_CheckBuffer(value):
        return False
    try:
        PyObject_GetBuffer(value, result, PyBUF_RECORDS_RO)
    except (BufferError, ValueError):
        return False
    if PyBuffer_IsContiguous(result, b"C"):
        return True
    PyBuffer_Release(result)
    return False
