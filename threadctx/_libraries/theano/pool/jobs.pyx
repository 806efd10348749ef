"""Makes and runs the jobs of Theano's pools. In Python it would take a fifth of a quick call."""

cimport cython

import sys


@cython.final
cdef class Job:
    """A call of function `number`, with a session's `state` or None; or else `whole(replica)`."""

    cdef public object number, args, key, rows, uses_replica, state, finish, whole

    def __init__(self, number=-1, args=()):
        self.number, self.args, self.rows, self.uses_replica = number, args, 1, True


def whole_job(run, *, uses_replica=True):
    cdef Job job = Job()
    job.whole, job.uses_replica = run, uses_replica
    return job


cdef class Jobs:
    """The part of the back end that every call passes through. A subclass has `run_together`."""

    cdef list inputs
    cdef object array_type

    def __init__(self, functions, bint joins):
        self.array_type = sys.modules["numpy"].ndarray
        if joins:
            self.inputs = [[c for c in each.input_storage if not c.implicit] for each in functions]

    def job(self, number, args):
        """Arrays are joined if they all have the same number of rows. Scalars must be equal."""
        cdef Job job = Job(number, args)
        cdef Py_ssize_t at, rows = 0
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
            job.args, job.key, job.rows = given, tuple(key), rows
        return job

    def run(self, replica, calls):
        cdef Job job = calls[0]
        if not job.uses_replica:
            return [job.whole(replica)]
        replica.reason = None
        if len(calls) > 1:
            results = self.run_together(replica, calls)
            replica.counts[replica.reason] += len(calls)
            return results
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
