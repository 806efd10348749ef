"""Finds the recording for a call of Theano's. In Python it would take a tenth of a quick call."""

import sys

cdef enum:
    MAX_KEYED_BYTES = 256


cdef class Replayable(ArrayLauncher):
    """A kernel sets `flag[0]` if it meets a bad index. `undo` pairs each buffer of the state with
    its value before the launch.
    """

    cpdef list run(self, list arrays):
        """None after a bad index. The state is then as it was."""
        outputs = ArrayLauncher.run(self, arrays)
        if not self.flag[0]:
            return outputs
        self.flag[0] = 0
        for buffer, before in self.undo or ():
            buffer[...] = before
        return None


cdef class Lookup:
    """`fed` says which arguments go straight to the GPU. `hidden` has the cells that the host
    reads, and `state` those that the copy changes. `weights` pairs the cell of each real weight
    with a cell of the value that the copy last saw.
    """

    def __init__(self, cache, list fed, list hidden, list state, list weights):
        self.cache, self.recordings = cache, cache.recordings
        self.array_type = sys.modules["numpy"].ndarray
        self.fed, self.hidden, self.state, self.weights = fed, hidden, state, weights

    cpdef key_of(self, args, list hidden):
        """All that a recording depends on, or None if a value is not in a form that one can take.

        That is the layouts of the arrays, and the values of those that the host reads.
        """
        cdef list key = [cell[0].shape for cell in self.state]
        cdef Py_ssize_t at, count = len(self.fed)
        if len(args) != count:
            return None
        for at in range(count + len(hidden)):
            value = args[at] if at < count else hidden[at - count][0]
            is_fed = at < count and self.fed[at]
            if type(value) is int and not is_fed:
                key.append(value)
            elif type(value) is not self.array_type or not value.flags.c_contiguous:
                return None
            elif is_fed or value.nbytes <= MAX_KEYED_BYTES:
                key.append((value.dtype, value.shape, is_fed or value.tobytes()))
            else:
                return None
        return tuple(key)

    cpdef list replay(self, args):
        """The outputs, if a recording fits the call just as it is."""
        cdef Py_ssize_t at
        cdef Replayable recording = self.recordings.get(self.key_of(args, self.hidden))
        if recording is None or self.is_stale:
            return None
        if not all_same(self.weights) or not all_same(recording.state):
            return None
        return recording.run([args[at] for at in range(len(self.fed)) if self.fed[at]])


cdef bint all_same(list pairs) except -1:
    """Whether, in each pair of cells, both hold the same object."""
    for one, other in pairs:
        if (<list>one)[0] is not (<list>other)[0]:
            return False
    return True
