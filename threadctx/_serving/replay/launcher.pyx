"""Fills a recording's inputs, launches it and copies its outputs, with one release of the GIL."""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memcpy

from threadctx._driver.cuda_api cimport CUDA_ERROR_NOT_READY, CUresult, check, ensure_ready
from threadctx._serving.waking cimport after_gil, before_gil, dropped_gil

cdef long long launch_count = 0


def launches():
    return launch_count


cdef class Launcher:
    """A graph, each launch of which waits for the stream `after`."""

    def __init__(self, Graph graph not None, Stream after not None):
        self.graph, self.after, self.last_used = graph, after, launch_count

    cdef int launch(self, Move *moves, Py_ssize_t before, Py_ssize_t count) except -1:
        """Makes the first `before` of the moves, runs the graph to its end, and makes the rest."""
        global launch_count
        cdef CUresult result
        ensure_ready()
        launch_count = self.last_used = launch_count + 1
        with nogil:
            dropped_gil()
            move_all(moves, before)
            result = self.graph.launch(self.after)
            move_all(moves + before, count - before)
            is_reserved = before_gil()
        after_gil(is_reserved)
        return check(result, "cuGraphLaunch")


cdef Move span_of(array, int layout) except *:
    """Where an array's bytes are."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, layout)
    PyBuffer_Release(&view)
    return Move(NULL, <char *>view.buf, view.len)


@cython.final
cdef class Staged:
    """A dense NumPy array that the graph reads or writes."""

    cdef object array, form
    cdef Move span

    def __init__(self, array):
        self.array, self.span = array, span_of(array, PyBUF_STRIDES)
        self.form = array.shape, array.dtype
        if not array.flags.c_contiguous:
            self.form += None, 0, array.strides


cdef class ArrayLauncher(Launcher):
    """For a graph that reads the NumPy arrays `inputs`, and fills `outputs`."""

    cdef list inputs, outputs

    def __init__(self, graph, after, inputs, outputs):
        super().__init__(graph, after)
        self.inputs, self.outputs = list(map(Staged, inputs)), list(map(Staged, outputs))

    def run(self, list arrays):
        """Returns new arrays."""
        cdef Py_ssize_t at = 0, count = len(self.inputs) + len(self.outputs)
        cdef Move *moves = <Move *>PyMem_Malloc(count * sizeof(Move) + 1)
        cdef Staged staged
        cdef list results = []
        if moves == NULL:
            raise MemoryError
        try:
            for staged in self.inputs:
                given = span_of(arrays[at], PyBUF_C_CONTIGUOUS)
                if given.size != staged.span.size:
                    raise RuntimeError("An argument was resized while its call was waiting.")
                moves[at] = Move(staged.span.source, given.source, given.size)
                at += 1
            for staged in self.outputs:
                results.append(type(staged.array)(*staged.form))
                moves[at] = staged.span
                moves[at].target = span_of(results[-1], PyBUF_STRIDES).source
                at += 1
            self.launch(moves, len(self.inputs), at)
        finally:
            PyMem_Free(moves)
        return results


def wait_for(Stream stream not None):
    """Waits for a stream, and then takes the GIL in turn with the other serving threads."""
    ensure_ready()
    cdef CUresult result = stream.query()
    if result == CUDA_ERROR_NOT_READY:
        with nogil:
            dropped_gil()
            result = stream.wait()
            is_reserved = before_gil()
        after_gil(is_reserved)
    check(result, "cuStreamSynchronize")


cdef void move_all(Move *moves, Py_ssize_t count) noexcept nogil:
    for at in range(count):
        if moves[at].size:
            memcpy(moves[at].target, moves[at].source, moves[at].size)
