"""The path of every call, from its job to its recording. In Python it would take a third of a
quick call.
"""

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.tuple cimport PyTuple_GET_ITEM

from threadctx._serving.locks cimport is_inside_update
from threadctx._serving.requests cimport Call

import sys

from threadctx._serving.replay.policy import Purpose

NO_ROWS = "its arguments are not arrays with the same number of rows"

cdef enum:
    MAX_KEYED_BYTES = 256


@cython.final
cdef class Job(Call):
    """A call of function `number`, in a `session` or None; or else `whole(replica)`.

    `given` has the caller's own arguments, if the model may be replaced while it waits.
    """

    cdef public Py_ssize_t number
    cdef public object args, session, finish, whole, given

    def __init__(self, number=-1, args=(), session=None):
        self.number, self.args, self.session = number, args, session

    cdef finished(self, result):
        return result if self.finish is None else self.finish(result)


def whole_job(run, *, uses_replica=True):
    cdef Job job = Job()
    job.whole, job.uses_replica = run, uses_replica
    job.skip_reason = "it is not one call of one function with plain arrays"
    return job


cdef class Jobs:
    """The back end's part. A subclass has `run_joined` and `run_in_parts`.

    Once `model.outputs` is no longer `outputs`, it passes each job to `run_outdated`.
    """

    cdef list inputs
    cdef object array_type
    cdef readonly Py_ssize_t max_rows
    cdef public object model, outputs, run_outdated

    def __init__(self, functions, Py_ssize_t max_rows):
        self.array_type, self.max_rows = sys.modules["numpy"].ndarray, max_rows
        if max_rows > 1:
            self.inputs = [[c for c in each.input_storage if not c.implicit] for each in functions]

    def job(self, Py_ssize_t number, args):
        """Arrays are joined if they all have the same number of rows. Scalars must be equal."""
        cdef Job job = Job.__new__(Job)
        cdef Py_ssize_t at, rows = 0
        job.number, job.args, job.skip_reason = number, args, NO_ROWS
        if self.inputs is None or len(args) != len(self.inputs[number]):
            return job
        key, given = [number], list(args)
        for at, arg in enumerate(args):
            if type(arg) is int:  # as it is, since a recording matches one at once
                key.append(arg)
                continue
            if type(arg) is not self.array_type:
                arg = given[at] = converted(self.inputs[number][at], arg)
            if type(arg) is not self.array_type:
                return job
            shape = <tuple>arg.shape
            if shape and not 0 < len(arg) == (rows or len(arg)):
                return job
            rows = len(arg) if shape else rows
            key.append((arg.dtype, shape[1:] if shape else arg.tobytes()))
        if rows:
            job.args, job.key, job.rows, job.skip_reason = given, tuple(key), rows, None
        return job

    def run(self, QuickReplica replica, calls):
        cdef Job job = calls[0]
        if job.given is not None and self.model.outputs is not self.outputs:
            return [self.run_outdated(*(<Job>each).given) for each in calls]
        if not job.uses_replica:
            return [job.whole(replica)]
        replica.reason = None
        if len(calls) > 1:
            results = self.run_joined(replica, calls)
            replica.counts[replica.reason] += len(calls)
            return [(<Job>each).finished(result) for each, result in zip(calls, results)]
        try:
            if job.whole is not None:
                return [job.whole(replica)]
            if job.rows > self.max_rows:
                return [job.finished(self.run_in_parts(replica, job))]
            return [job.finished(replica.call(job.number, job.args, job.session))]
        finally:
            replica.counts[replica.reason] += 1


cdef object converted(cell, value):
    try:
        return cell.type.filter(value, cell.strict, cell.allow_downcast)
    except Exception:
        return None  # alone, the call gets Theano's own error


cdef class QuickReplica:
    """A copy's part. A subclass has `catch_up` and `call_slowly`.

    `replayers` has a Lookup or None for each function. The `occupant` is the session whose state
    is in the cells. `counts` has the calls by why they were not replayed, and `reason` says that of
    the last one.
    """

    cdef public list replayers
    cdef public object mirror, reseeded, counts, reason, occupant
    cdef public bint has_state

    cpdef call(self, Py_ssize_t number, args, session=None, kwargs=None, purpose=Purpose.SERVE):
        cdef Lookup lookup = self.replayers[number]
        if session is None:
            is_in_place = not self.has_state
        else:
            is_in_place = session is self.occupant and not session.has_ended
        if not is_in_place or self.mirror is not None or self.reseeded.any or is_inside_update():
            self.catch_up(session)
        if lookup is not None and not kwargs and (outputs := lookup.replay(args)) is not None:
            return lookup.shape_result(outputs)
        return self.call_slowly(number, args, kwargs or {}, purpose)


cdef class Lookup:
    """A replayer's part.

    `fed` says which arguments go straight to the GPU. `hidden` has the cells that the host reads,
    and `state` those that the copy changes. `weights` pairs the cell of each real weight with a
    cell of the value that the recordings read.
    """

    cdef public list fed, hidden, state, weights
    cdef public object shape_result
    cdef dict recordings
    cdef object array_type

    def __init__(self, dict recordings):
        self.recordings, self.array_type = recordings, sys.modules["numpy"].ndarray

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
        recording = self.recordings.get(self.key_of(args, self.hidden))
        if recording is None or not all_same(self.weights) or not all_same(recording.state):
            return None
        return self.launch(recording, args)

    cpdef list launch(self, recording, args):
        """None after a bad index. The state is then as it was."""
        outputs = recording.run([args[at] for at in range(len(self.fed)) if self.fed[at]])
        return recording.undo() if recording.flag[0] else outputs


cpdef bint all_same(list pairs) except -1:
    """Whether, in each pair of cells, both hold the same object.

    It borrows its references, or every serving thread would write to every weight's count.
    """
    for at in range(len(pairs)):
        pair = PyList_GET_ITEM(pairs, at)
        one, other = PyTuple_GET_ITEM(<tuple>pair, 0), PyTuple_GET_ITEM(<tuple>pair, 1)
        if PyList_GET_ITEM(<list>one, 0) != PyList_GET_ITEM(<list>other, 0):
            return False
    return True
