"""Theano's side of the serving pool: joining calls of NumPy arrays, and splitting their results."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache, partial
from typing import Any, Optional

from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano.graphs import cells_of, is_on_gpu
from threadctx._libraries.theano.pool.copies import CopyMaker
from threadctx._libraries.theano.pool.jobs import Job, Jobs
from threadctx._libraries.theano.pool.replica import Replica, map_outputs
from threadctx._libraries.theano.pool.row_proof import needs_one_row_trial, why_rows_mix
from threadctx._scope.scope import Binding
from threadctx._serving.backend import Backend, NotJoined, largest_first, padded
from threadctx._serving.locks import AccessSet
from threadctx._serving.replay.cache import replay_stats
from threadctx._serving.replay.policy import Purpose

_FEW_SHAPES = 8
_CALLS_WORTH_JOINING = 8  # an ordinary call takes about as long as this many replays


def refuse_batching(functions: list[Any]) -> None:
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


class TheanoBackend(Jobs, Backend):
    reading: AccessSet

    def __init__(
        self, maker: CopyMaker, functions: list[Any], reading: AccessSet, max_rows: int, pads: bool
    ) -> None:
        super().__init__(functions, max_rows)
        self._maker, self._functions, self.reading = maker, functions, reading
        self._pads, self._verdict = pads, lru_cache(64)(partial(_verdict, functions))
        self._takes_one_row: set[Hashable] = set()
        self.real_calls = Counter[Optional[str]]()  # those that use the real variables
        self._counts: list[dict[str | None, int]] = [self.real_calls]
        self._common: set[Hashable] = set()  # the keys whose batches are recorded

    def make(self, gpu: Binding | None) -> Replica:
        replica = self._maker.make(gpu)
        self._counts.append(replica.counts)
        return replica

    def device_of(self, replica: Replica) -> int | None:
        return replica.device

    def run_together(self, replica: Replica, calls: Sequence[Job]) -> list[Any]:
        """Several calls as one, or one that has too many rows in parts."""
        job, reason = calls[0], self._why_not_joined(replica, calls[0])
        if len(calls) > 1:
            if reason:
                raise NotJoined(reason)
            self._check_worth_joining(job, len(calls))
            return self._run_joined(replica, calls, Purpose.SERVE)
        result = (
            replica.call(None, job.number, job.args) if reason else self._in_parts(replica, job)
        )
        return [job.finish(result) if job.finish else result]

    def _why_not_joined(self, replica: Replica, job: Job) -> str | None:
        given = ((at, arg) for at, arg in enumerate(job.args) if not getattr(arg, "ndim", 0))
        scalars = tuple((at, arg if type(arg) is int else arg.item()) for at, arg in given)
        reason, needs_trial = self._verdict(job.number, scalars)
        if needs_trial and job.key not in self._takes_one_row:
            args = [arg[:1] if getattr(arg, "ndim", 0) else arg for arg in job.args]
            if any(len(part) != 1 for part in _outputs(replica.call(None, job.number, args))):
                return "it does not return a row for each input"
            self._takes_one_row.add(job.key)
        return reason

    def _in_parts(self, replica: Replica, job: Job) -> Any:
        import numpy as np

        results = []
        for start in range(0, job.rows, self.max_rows):
            rows = slice(start, start + self.max_rows)
            args = [arg[rows] if getattr(arg, "ndim", 0) else arg for arg in job.args]
            results.append(replica.call(None, job.number, args))
        joined = map(np.concatenate, zip(*map(_outputs, results)))
        return map_outputs(self._functions[job.number], results[0], lambda _: next(joined))

    def _check_worth_joining(self, job: Job, count: int) -> None:
        """Each copy records each size of each shape, so with many shapes most batches are new."""
        if not self._maker.skip_reasons[job.number] and job.key not in self._common:
            if len(self._common) >= _FEW_SHAPES and count < _CALLS_WORTH_JOINING:
                raise NotJoined("it has many shapes, and too few calls of this one came together")
            self._common.add(job.key)

    def _run_joined(self, replica: Replica, jobs: Sequence[Job], purpose: Purpose) -> list[Any]:
        import numpy as np

        first, rows = jobs[0], sum(job.rows for job in jobs)
        size = padded(rows, self.max_rows) if self._pads else rows
        args = [
            np.concatenate([job.args[at] for job in jobs] + [arg[:1]] * (size - rows))
            if getattr(arg, "ndim", 0)
            else arg
            for at, arg in enumerate(first.args)
        ]
        whole = replica.call(None, first.number, args, None, purpose)
        function, start, results = self._functions[first.number], 0, []
        if any(getattr(part, "shape", ())[:1] != (size,) for part in _outputs(whole)):
            raise NotJoined("it does not return a row for each input")
        for job in jobs:
            result = map_outputs(function, whole, partial(_rows, start, start + job.rows))
            results.append(job.finish(result) if job.finish else result)
            start += job.rows
        return results

    def warm_up(self, replica: Replica, job: Job) -> None:
        if job.whole is not None:  # it may change the real variables
            return
        replica.call(None, job.number, job.args, None, Purpose.WARM_UP)
        if job.key is not None and not self._why_not_joined(replica, job):
            most = self.max_rows // job.rows
            counts = {padded(n * job.rows, self.max_rows): n for n in range(2, most + 1)}.values()
            for count in largest_first(counts)[: None if self._pads else 1]:
                self._common.add(job.key)
                self._run_joined(replica, [job] * count, Purpose.WARM_UP)

    def stats(self) -> dict[str, Any]:
        return replay_stats(self._counts) | {"memory": self._maker.memory()}

    def free(self, replicas: list[Replica]) -> None:
        has_memory = any(replica.has_own_contexts for replica in replicas)
        replicas.clear()
        self._maker.release()
        # Theano's functions are full of cycles, and each round lets go of more.
        for _ in range(4 * has_memory):
            if not gc.collect():
                break


def _verdict(functions: list[Any], number: int, scalars: Any) -> tuple[str | None, bool]:
    """Why rows may mix, and whether the proof that they do not needs a call of one row to work."""
    reason = why_rows_mix(functions[number], dict(scalars))
    return reason, not reason and needs_one_row_trial(functions[number], dict(scalars))


def _rows(start: int, stop: int, array: Any) -> Any:
    return array[start:stop].copy()


def _outputs(result: Any) -> list[Any]:
    if isinstance(result, dict):
        return list(result.values())
    return result if isinstance(result, list) else [result]
