"""Makes and runs the jobs of Theano's pools. In Python it would take a fifth of a quick call."""

cimport cython

from threadctx._libraries.theano.pool.lookup cimport Lookup
from threadctx._serving.locks cimport is_inside_update
from threadctx._serving.requests cimport Call

import sys

NO_ROWS = "its arguments are not arrays with the same number of rows"


@cython.final
cdef class Job(Call):
    """A call of function `number`, with a session's `state` or None; or else `whole(replica)`.

    `given` has the caller's own arguments, if the model may be replaced while it waits.
    """

    cdef public Py_ssize_t number
    cdef public object args, state, finish, whole, given

    def __init__(self, number=-1, args=()):
        self.number, self.args = number, args


cdef class QuickReplica:
    """`quick` has the Lookup of each function that needs nothing done before a replay, or None.

    If it `has_state`, that holds only for the session whose state is its `occupant`.
    `counts` has the calls by why they were not replayed, and `reason` says that of the last one.
    """

    cdef public list quick
    cdef public object reseeded, counts, reason, occupant
    cdef public bint has_state


def whole_job(run, *, uses_replica=True):
    cdef Job job = Job()
    job.whole, job.uses_replica = run, uses_replica
    job.skip_reason = "it is not one call of one function with plain arrays"
    return job


cdef class Jobs:
    """The part of the back end that every call passes through. A subclass has `run_together`.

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

    def job_or_else(self, Py_ssize_t number, bint takes_list, otherwise, tuple args, dict kwargs):
        """`otherwise(args, kwargs)` makes the job unless this is a plain call of the function."""
        if kwargs or takes_list and (len(args) != 1 or type(args[0]) not in (list, tuple)):
            return otherwise(args, kwargs)
        return self.job(number, args[0] if takes_list else args)

    cpdef Job job(self, Py_ssize_t number, args):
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
        cdef Lookup lookup
        cdef bint is_in_place
        if job.given is not None and self.model.outputs is not self.outputs:
            return [self.run_outdated(*(<Job>each).given) for each in calls]
        if not job.uses_replica:
            return [job.whole(replica)]
        replica.reason = None
        if len(calls) > 1 or job.rows > self.max_rows:
            results = self.run_together(replica, calls)
            replica.counts[replica.reason] += len(calls)
            return results
        if job.state is None:
            is_in_place = not replica.has_state
        else:
            is_in_place = job.state is replica.occupant and not job.state.has_ended
        lookup = replica.quick[job.number] if job.whole is None and is_in_place else None
        if lookup is not None and not replica.reseeded.any and not is_inside_update():
            if (outputs := lookup.replay(job.args)) is not None:
                replica.counts[None] += 1
                result = lookup.shape_result(outputs)
                return [result if job.finish is None else job.finish(result)]
        try:
            if job.whole is None:
                result = replica.call(job.state, job.number, job.args)
            else:
                result = job.whole(replica)
        finally:
            replica.counts[replica.reason] += 1
        return [result if job.finish is None else job.finish(result)]


cdef object converted(cell, value):
    try:
        return cell.type.filter(value, cell.strict, cell.allow_downcast)
    except Exception:
        return None  # alone, the call gets Theano's own error
