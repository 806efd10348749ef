"""Fills a recording's inputs, launches it and copies its outputs, with one release of the GIL."""

cimport cython
from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uintptr_t
from libc.string cimport memcpy

from threadctx._driver.cuda_api cimport CUDA_ERROR_NOT_READY, CUresult, check, ensure_ready
from threadctx._driver.graphs cimport Graph
from threadctx._driver.streams cimport Stream
from threadctx._serving.waking cimport after_gil, before_gil, dropped_gil

ctypedef struct Move:
    char *target
    char *source
    size_t size


cdef Move span_of(array, int layout) except *:
    """Where an array's bytes are. It may also be given as a pair of its address and size."""
    cdef Py_buffer view
    if type(array) is tuple:
        return Move(NULL, <char *><uintptr_t>(<tuple>array)[0], (<tuple>array)[1])
    PyObject_GetBuffer(array, &view, layout)
    PyBuffer_Release(&view)
    return Move(NULL, <char *>view.buf, view.len)


@cython.final
cdef class Staged:
    """A dense NumPy array that the graph reads or writes."""

    cdef object array, shape, dtype, strides
    cdef Move span

    def __init__(self, array):
        self.array, self.span = array, span_of(array, PyBUF_STRIDES)
        self.shape, self.dtype = array.shape, array.dtype
        self.strides = None if array.flags.c_contiguous else array.strides


@cython.final
cdef class Launcher:
    """`inputs` and `outputs` are arrays for `rows` rows. A launch waits for the stream `after`."""

    cdef Graph graph
    cdef Stream after
    cdef list inputs, outputs
    cdef Py_ssize_t rows

    def __init__(self, Graph graph not None, Stream after not None, inputs, outputs, rows=1):
        self.graph, self.after, self.rows = graph, after, rows
        self.inputs, self.outputs = list(map(Staged, inputs)), list(map(Staged, outputs))

    def run(self, list calls):
        """Each call is a number of rows, and its inputs. Returns a list of new arrays for each."""
        cdef Py_ssize_t reads, count = self.rows * len(self.inputs) + len(calls) * len(self.outputs)
        cdef Move *moves = <Move *>PyMem_Malloc(count * sizeof(Move) + 1)
        cdef CUresult result
        cdef list results = []
        if moves == NULL:
            raise MemoryError
        try:
            ensure_ready()
            if sum([call[0] for call in calls]) > self.rows:
                raise ValueError("The calls have more rows than the recording.")
            reads = self.plan_inputs(calls, moves)
            count = self.plan_outputs(calls, moves + reads, results)
            with nogil:
                dropped_gil()
                move_all(moves, reads)
                result = self.graph.launch(self.after)
                move_all(moves + reads, count)
                is_reserved = before_gil()
            after_gil(is_reserved)
        finally:
            PyMem_Free(moves)
        check(result, "cuGraphLaunch")
        return results

    cdef Py_ssize_t plan_inputs(self, list calls, Move *moves) except -1:
        """Padding repeats the first row, which is sure to be valid."""
        cdef Py_ssize_t count = 0, row, rows, at
        cdef size_t row_size
        cdef Staged staged
        for at, staged in enumerate(self.inputs):
            row, row_size = 0, staged.span.size // self.rows
            for rows, inputs in calls:
                moves[count] = span_of(inputs[at], PyBUF_C_CONTIGUOUS)
                if moves[count].size != rows * row_size:
                    raise RuntimeError("An argument was resized while its call was waiting.")
                moves[count].target = staged.span.source + row * row_size
                row, count = row + rows, count + 1
            for row in range(row, self.rows):
                moves[count] = Move(
                    staged.span.source + row * row_size, staged.span.source, row_size)
                count += 1
        return count

    cdef Py_ssize_t plan_outputs(self, list calls, Move *moves, list results) except -1:
        """The memory is NumPy's, since PyTorch would give up the GIL to allocate."""
        cdef Py_ssize_t count = 0, row = 0, rows
        cdef Staged staged
        cdef Move own
        for rows, _ in calls:
            arrays = []
            for staged in self.outputs:
                shape = staged.shape if rows == self.rows else (rows,) + staged.shape[1:]
                arrays.append(type(staged.array)(shape, staged.dtype, None, 0, staged.strides))
                own = span_of(arrays[-1], PyBUF_STRIDES)
                moves[count] = Move(
                    own.source, staged.span.source + row * (staged.span.size // self.rows),
                    own.size)
                count += 1
            results.append(arrays)
            row += rows
        return count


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
