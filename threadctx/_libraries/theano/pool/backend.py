"""Theano's side of the serving pool: joining calls of NumPy arrays, and splitting their results."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano.graphs import cells_of, is_on_gpu
from threadctx._libraries.theano.pool.copies import CopyMaker, Options
from threadctx._libraries.theano.pool.jobs import Job, Jobs
from threadctx._libraries.theano.pool.replica import Replica
from threadctx._libraries.theano.pool.results import as_list, map_outputs
from threadctx._libraries.theano.pool.row_proof import prove_rows_apart
from threadctx._serving.backend import NO_ROW, NotJoined, largest_first, padded
from threadctx._serving.locks import AccessSet
from threadctx._serving.pool import whole_number
from threadctx._serving.replay.policy import Purpose

_FEW_SHAPES = 8
_CALLS_WORTH_JOINING = 8  # an ordinary call takes about as long as this many replays


def _refuse_batching(functions: list[Any]) -> None:
    for function in functions:
        if cells_of(function).changed:
            reason = "updates variables, as a stateful model or a training step does"
        elif any(is_on_gpu(spec.variable) for spec in function.maker.outputs):
            reason = "returns arrays on the GPU"
        elif not function.maker.outputs or not all(
            getattr(spec.variable, "ndim", 0) for spec in function.maker.outputs
        ):
            reason = "does not return a row for each input"
        else:
            continue
        raise ThreadCtxError(
            f"Calls of this function cannot be joined: it {reason}. Leave out max_batch_size."
        )


class TheanoBackend(Jobs, CopyMaker):
    def __init__(self, functions: list[Any], reading: AccessSet, options: Options) -> None:
        if (max_rows := whole_number("max_batch_size", options.max_batch_size, 1) or 1) > 1:
            _refuse_batching(functions)
        Jobs.__init__(self, functions, max_rows)
        CopyMaker.__init__(self, functions, reading, options)
        self._pads = options.replay
        self._prove = lru_cache(64)(lambda at, given: prove_rows_apart(functions[at], dict(given)))
        self._takes_one_row: set[Hashable] = set()
        self._common: set[Hashable] = set()  # the keys whose batches are recorded

    def _why_not_joined(self, replica: Replica, job: Job) -> str | None:
        given = ((at, arg) for at, arg in enumerate(job.args) if not getattr(arg, "ndim", 0))
        scalars = tuple((at, arg if type(arg) is int else arg.item()) for at, arg in given)
        reason, needs_trial = self._prove(job.number, scalars)
        if needs_trial and job.key not in self._takes_one_row:
            if not _has_rows(_call_rows(replica, job, 0, 1), 1):
                return NO_ROW
            self._takes_one_row.add(job.key)
        return reason

    def run_in_parts(self, replica: Replica, job: Job) -> Any:
        """For a call that has too many rows."""
        import numpy as np

        if self._why_not_joined(replica, job):
            return replica.call(job.number, job.args)
        starts = range(0, job.rows, self.max_rows)
        results = [_call_rows(replica, job, start, self.max_rows) for start in starts]
        joined = map(np.concatenate, zip(*map(as_list, results)))
        return map_outputs(results[0], lambda _: next(joined))

    def run_joined(self, replica: Replica, jobs: Sequence[Job]) -> list[Any]:
        if reason := self._why_not_joined(replica, job := jobs[0]):
            raise NotJoined(reason)
        # Each copy records each size of each shape, so with many shapes most batches are new.
        if not self._skip_reasons[job.number] and job.key not in self._common:
            if len(self._common) >= _FEW_SHAPES and len(jobs) < _CALLS_WORTH_JOINING:
                raise NotJoined("it has many shapes, and too few calls of this one came together")
            self._common.add(job.key)
        return self._join(replica, jobs, Purpose.SERVE)

    def _join(self, replica: Replica, jobs: Sequence[Job], purpose: Purpose) -> list[Any]:
        import numpy as np

        *starts, rows = accumulate((job.rows for job in jobs), initial=0)
        size = padded(rows, self.max_rows) if self._pads else rows
        args = [
            np.concatenate([job.args[at] for job in jobs] + [arg[:1]] * (size - rows))
            if getattr(arg, "ndim", 0)
            else arg
            for at, arg in enumerate(jobs[0].args)
        ]
        whole = replica.call(jobs[0].number, args, None, None, purpose)
        if not _has_rows(whole, size):
            raise NotJoined(NO_ROW)
        return [map_outputs(whole, partial(_rows, at, job.rows)) for at, job in zip(starts, jobs)]

    def warm_up(self, replica: Replica, job: Job) -> None:
        if job.whole is not None:  # it may change the real variables
            return
        replica.call(job.number, job.args, None, None, Purpose.WARM_UP)
        if job.key is not None and not self._why_not_joined(replica, job):
            most = self.max_rows // job.rows
            counts = {padded(n * job.rows, self.max_rows): n for n in range(2, most + 1)}.values()
            for count in largest_first(counts)[: None if self._pads else 1]:
                self._common.add(job.key)
                self._join(replica, [job] * count, Purpose.WARM_UP)


def _call_rows(replica: Replica, job: Job, start: int, count: int) -> Any:
    args = [arg[start : start + count] if getattr(arg, "ndim", 0) else arg for arg in job.args]
    return replica.call(job.number, args)


def _has_rows(result: Any, count: int) -> bool:
    return all(getattr(part, "shape", ())[:1] == (count,) for part in as_list(result))


def _rows(start: int, count: int, array: Any) -> Any:
    return array[start : start + count].copy()
