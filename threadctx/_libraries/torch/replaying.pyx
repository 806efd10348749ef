"""The path of a call whose recording is ready. Any thread takes it, and it runs no Python."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_New
from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock,
    PyThread_release_lock, PyThread_type_lock,
)
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t, uintptr_t
from libc.stdlib cimport free, malloc

from threadctx._libraries.torch.arguments cimport TorchCall
from threadctx._libraries.torch.trees cimport rebuild
from threadctx._serving.locks cimport this_thread
from threadctx._serving.replay.launcher cimport Launcher, Move
from threadctx._serving.waking cimport after_gil, before_gil, dropped_gil

import torch

from threadctx._serving.replay.cache import NotRecorded

# DLPack's DLManagedTensor, with its inner structs written out.
cdef struct Managed:
    void *data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset
    void *context
    void (*deleter)(void *) noexcept nogil

cdef enum:
    DLPACK_CPU = 1
    ALIGNMENT = 64
    MAX_PRESSURE = 24

cdef object from_dlpack = torch._C._from_dlpack
cdef dict DLPACK_CODES = {
    **dict.fromkeys((torch.int8, torch.int16, torch.int32, torch.int64), 0), torch.uint8: 1,
    **dict.fromkeys((torch.float16, torch.float32, torch.float64), 2), torch.bfloat16: 4,
    torch.bool: 6,
}


@cython.final
cdef class Port:
    """Pinned memory for a tensor of `rows` rows. `padding` is a whole row of its pad value."""

    cdef readonly uintptr_t address
    cdef size_t size, row_size
    cdef tuple shape
    cdef bytes padding
    cdef uint8_t code, bits

    def __init__(self, tensor, uintptr_t address, size_t rows, bytes padding):
        if tensor.dtype not in DLPACK_CODES or tensor.is_neg():
            raise NotRecorded(f"it takes or returns a tensor of {tensor.dtype}")
        self.address, self.size, self.row_size = address, tensor.nbytes, tensor.nbytes // rows
        self.shape, self.padding = tuple(tensor.shape), padding
        self.code, self.bits = DLPACK_CODES[tensor.dtype], 8 * tensor.element_size()

    cdef object new_tensor(self, Py_ssize_t rows, bint is_item, Move *move):
        """With 0 for all its rows. PyTorch's own factories would give up the GIL."""
        cdef Py_ssize_t at, ndim = len(self.shape)
        cdef size_t header = sizeof(Managed) + ndim * sizeof(int64_t) + ALIGNMENT
        move.size = rows * self.row_size if rows else self.size
        cdef Managed *managed = <Managed *>malloc(header + move.size)
        if managed == NULL:
            raise MemoryError
        move.target = <char *>((<uintptr_t>managed + header) // ALIGNMENT * ALIGNMENT)
        managed[0] = Managed(move.target, DLPACK_CPU, 0, ndim, self.code, self.bits, 1,
                             <int64_t *>(managed + 1), NULL, 0, NULL, free)
        for at in range(ndim):
            managed.shape[at] = rows if rows and not at else self.shape[at]
        if is_item and ndim and managed.shape[0] == 1:
            managed.shape, managed.ndim = managed.shape + 1, ndim - 1
        return from_dlpack(PyCapsule_New(managed, "dltensor", NULL))


cdef class LaneLock:
    """Recordings that share a stream and memory run one at a time."""

    cdef PyThread_type_lock lock
    cdef unsigned long long holder

    def __cinit__(self):
        self.lock = PyThread_allocate_lock()

    def __dealloc__(self):
        PyThread_free_lock(self.lock)

    cdef bint acquire(self, bint waits) noexcept:
        if not PyThread_acquire_lock(self.lock, NOWAIT_LOCK):
            if not waits or self.holder == this_thread():  # as in a signal handler
                return False
            with nogil:
                dropped_gil()
                PyThread_acquire_lock(self.lock, WAIT_LOCK)
                is_reserved = before_gil()
            after_gil(is_reserved)
        self.holder = this_thread()
        return True

    cdef void release(self) noexcept:
        self.holder = 0
        PyThread_release_lock(self.lock)

    def call(self, function, /, *args):
        is_acquired = self.acquire(True)
        try:
            return function(*args)
        finally:
            if is_acquired:
                self.release()


cdef class Recording(Launcher):
    """A graph for `size` rows, which copies its `inputs` from the CPU and its `outputs` back."""

    cdef public LaneLock lane
    cdef public Py_ssize_t size
    cdef public object spec
    cdef public list inputs, outputs

    cpdef list run(self, calls):
        """The tensors of each call's result. Hold the lane."""
        cdef TorchCall call
        cdef Port port
        cdef Py_ssize_t before, at, row = 0
        cdef list results = [], tensors
        at = 2 * self.size * len(self.inputs) + len(calls) * len(self.outputs)
        cdef Move *moves = <Move *>PyMem_Malloc(at * sizeof(Move) + 1)
        if moves == NULL:
            raise MemoryError
        try:
            at = before = self.plan_inputs(calls, moves)
            for call in calls:
                results.append(tensors := [])
                for port in self.outputs:
                    moves[at].source = <char *>port.address + row * port.row_size
                    tensors.append(port.new_tensor(
                        0 if call.rows == self.size else call.rows, call.is_item, moves + at))
                    at += 1
                row += call.rows
            self.launch(moves, before, at)
        finally:
            PyMem_Free(moves)
        return results

    cdef Py_ssize_t plan_inputs(self, calls, Move *moves) except -1:
        """Spare rows repeat the first, which is sure to be valid."""
        cdef TorchCall call
        cdef Port port
        cdef Py_ssize_t count = 0, at, row
        cdef size_t each
        cdef char *target
        for at, port in enumerate(self.inputs):
            target = <char *>port.address
            for call in calls:
                span = call.span_of(at)
                each = span.size // call.rows
                if each > port.row_size or each < port.row_size and port.padding is None:
                    raise RuntimeError("An argument was resized while its call was waiting.")
                for row in range(call.rows):
                    moves[count] = Move(target, span.source + row * each, each)
                    moves[count + 1] = Move(target + each, NULL, port.row_size - each)
                    if port.padding is not None:
                        moves[count + 1].source = port.padding
                    target, count = target + port.row_size, count + 2
            while target < <char *>port.address + port.size:
                moves[count] = Move(target, <char *>port.address, port.row_size)
                target, count = target + port.row_size, count + 1
        return count


cdef class Plan:
    """The recordings of one layout at one length and size, each on a lane of its own.

    Calls of `row_counts` rows may share it. `cuts` has the axes of each output that have its
    length, and is None unless shorter calls may be padded to that.
    """

    cdef public Py_ssize_t length, size
    cdef public set row_counts
    cdef public list cuts, recordings
    cdef Py_ssize_t pressure  # it rises when more than a quarter of its launches wait for a lane

    cpdef bint takes(self, calls) except -1:
        cdef TorchCall call
        cdef Py_ssize_t rows = 0
        for call in calls:
            rows += call.rows
            if call.length > self.length or call.length < self.length and self.cuts is None:
                return False
            if call.rows != self.size and call.rows not in self.row_counts:
                return False
        return rows <= self.size and len(self.recordings) > 0


cdef class Replayer:
    """`routes` has the best plan for a key and a number of rows, for as long as the `guards` hold.

    `counts` has the calls by why they were not replayed. A subclass has `note_busy`.
    """

    cdef public dict routes
    cdef public object guards
    cdef readonly dict counts
    cdef readonly Py_ssize_t running
    cdef Py_ssize_t waits

    def __cinit__(self):
        self.routes, self.counts = {}, {}

    cpdef count(self, reason, Py_ssize_t calls):
        with cython.critical_section(self):
            self.counts[reason] = self.counts.get(reason, 0) + calls

    def quick(self, calls):
        """The results, or None if anything has to be decided first."""
        cdef TorchCall call = calls[0]
        cdef Py_ssize_t rows = 0
        for each in calls:
            rows += (<TorchCall>each).rows
        guards = self.guards  # before the routes, which are dropped before the guards are replaced
        cdef Plan plan = self.routes.get((call.key or call.layout, rows))
        if plan is None or not plan.takes(calls) or guards.first_change() is not None:
            return None
        if guards is not self.guards:
            return None
        for call in calls:
            if not call.is_in_range():
                return None
        if (results := self.replay(plan, calls)) is not None:
            self.count(None, len(calls))
        return results

    cpdef list replay(self, Plan plan, calls):
        """None if its recordings have been dropped."""
        cdef Recording recording
        cdef TorchCall call
        cdef list recordings = plan.recordings
        if not recordings:
            return None
        self.running += 1
        try:
            for recording in recordings:
                if recording.lane.acquire(False):
                    plan.pressure -= plan.pressure > 0
                    break
            else:
                plan.pressure += 3
                if plan.pressure >= MAX_PRESSURE and self.running > len(recordings):
                    plan.pressure = 0
                    self.note_busy(plan)
                self.waits += 1
                recording = recordings[self.waits % len(recordings)]
                if not recording.lane.acquire(True):
                    return None
            try:
                results = recording.run(calls)
            finally:
                recording.lane.release()
        finally:
            self.running -= 1
        for at, call in enumerate(calls):
            tensors = results[at]
            if call.length < plan.length and any(plan.cuts):
                tensors = [cut(tensor, axes, call) for tensor, axes in zip(tensors, plan.cuts)]
            results[at] = rebuild(recording.spec, tensors)
        return results


cpdef cut(tensor, axes, TorchCall call):
    """Takes the padding off a tensor of a call's result."""
    for axis in axes:
        tensor = tensor.narrow(axis - call.is_item, 0, call.length)
    return tensor.clone(memory_format=torch.contiguous_format) if axes else tensor
