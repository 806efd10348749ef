"""Theano's side of the serving pool: joining calls of NumPy arrays, and splitting their results."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from threadctx._core.errors import ThreadCtxError
from threadctx._libraries.theano.graphs import cells_of, is_on_gpu
from threadctx._libraries.theano.pool.replica import Replica, map_outputs
from threadctx._serving.access import AccessSet
from threadctx._serving.back_end import BackEnd, NotJoined
from threadctx._serving.batches import padded
from threadctx._serving.lending import Lender

ANY_COPY = -1
_CALLS_UNTIL_RECORDED = 3
_FEW_SHAPES = 8
_CALLS_WORTH_JOINING = 8  # an ordinary call takes about as long as this many replays


class Job(NamedTuple):
    """A call of function `number` on a copy, or else `whole()`, which finds its own."""

    number: int = -1
    args: Sequence[Any] = ()
    key: Hashable | None = None
    rows: int = 1
    finish: Callable[[Any], Any] | None = None
    whole: Callable[[], Any] | None = None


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


class Copies(BackEnd):
    """A replica is the number of one of the lender's copies."""

    needs_row_check = True

    def __init__(
        self, lender: Lender, functions: list[Any], reading: AccessSet, most_rows: int, pads: bool
    ) -> None:
        self._lender, self._functions, self.reading = lender, functions, reading
        self._inputs = [[c for c in each.input_storage if not c.implicit] for each in functions]
        self._most_rows, self.pads = most_rows, pads
        self._devices: list[int | None] = [copy.device for copy in lender.copies]
        self._tallies = [copy.tally for copy in lender.copies]
        self._is_replayed = [obstacle is None for obstacle in lender.copies[0].obstacles]
        self._array = sys.modules["numpy"].ndarray
        self.real_calls = [0]
        self._common: set[Hashable] = set()  # the keys whose batches are recorded

    def device_of(self, replica: int) -> int | None:
        return self._devices[replica]

    def job(self, index: int, args: Sequence[Any], finish: Any = None) -> Job:
        """Arrays are joined if they all have the same number of rows. Scalars must be equal."""
        if self._most_rows == 1 or len(args) != len(cells := self._inputs[index]):
            return Job(index, args, None, 1, finish)
        key: list[Any] = [index]
        given, rows = list(args), 0
        for at, arg in enumerate(args):
            if type(arg) is int:  # as it is, since a recording matches one at once
                key.append(arg)
                continue
            if type(arg) is not self._array:
                arg = given[at] = _converted(cells[at], arg)
            if type(arg) is not self._array or (
                arg.ndim and not 0 < len(arg) == (rows or len(arg))
            ):
                return Job(index, args, None, 1, finish)
            rows = len(arg) if arg.ndim else rows
            key += arg.dtype, arg.shape[1:] if arg.ndim else arg.tobytes()
        return Job(index, given, tuple(key) if rows else None, rows or 1, finish)

    def run(self, replica: int | None, calls: Sequence[Job]) -> list[Any]:
        job, copy = calls[0], ANY_COPY  # the lender knows which copies other calls are using
        if job.whole is not None:
            return [job.whole()]
        if len(calls) > 1:
            self._check_worth_joining(job, len(calls))
            return self._run_joined(copy, calls, len(calls))
        result = self._lender.call(copy, Replica.call, None, job.number, *job.args)
        return [job.finish(result) if job.finish else result]

    def _check_worth_joining(self, job: Job, count: int) -> None:
        """Each copy records each size of each shape, so with many shapes most batches are new."""
        if self._is_replayed[job.number] and job.key not in self._common:
            if len(self._common) >= _FEW_SHAPES and count < _CALLS_WORTH_JOINING:
                raise NotJoined("it has many shapes, and too few calls of this one came together")
            self._common.add(job.key)

    def rerun(self, replica: int, calls: Sequence[Job]) -> list[Any]:
        return self._run_joined(replica, calls, 0)

    def _run_joined(self, copy: int, jobs: Sequence[Job], counts_as: int) -> list[Any]:
        import numpy as np

        first, rows = jobs[0], sum(job.rows for job in jobs)
        size = padded(rows, self._most_rows) if self.pads and len(jobs) > 1 else rows
        args = [
            np.concatenate([job.args[at] for job in jobs] + [arg[:1]] * (size - rows))
            if getattr(arg, "ndim", 0)
            else arg
            for at, arg in enumerate(first.args)
        ]
        whole = self._lender.call(copy, Replica.call_for, counts_as, first.number, args)
        function, start, results = self._functions[first.number], 0, []
        if any(getattr(part, "shape", ())[:1] != (size,) for part in _outputs(whole)):
            raise NotJoined("it does not return a row for each input")
        for job in jobs:
            result = map_outputs(function, whole, partial(_rows, start, start + job.rows))
            results.append(job.finish(result) if job.finish else result)
            start += job.rows
        return results

    def warm_up(self, replica: int, calls: Sequence[Job]) -> None:
        """A call that changes the real variables has no copy to warm."""
        if calls[0].whole is None:
            for _ in range(_CALLS_UNTIL_RECORDED if self.pads else 1):
                if len(calls) > 1:
                    self._common.add(calls[0].key)
                    self.rerun(replica, calls)
                else:
                    self._lender.call(replica, Replica.call_for, 0, calls[0].number, calls[0].args)

    def have_same_inputs(self, one: Job, other: Job) -> bool:
        import numpy as np

        return all(map(np.array_equal, one.args, other.args))

    def agree(self, call: Job, one: Any, other: Any, *, same_kernels: bool) -> bool:
        return all(map(partial(_is_close, same_kernels), _outputs(one), _outputs(other)))

    def stats(self, counts: dict[str, Any]) -> dict[str, Any]:
        """Sessions and plain calls go straight to the copies, so the copies keep the count."""
        replayed, reasons = 0, +Counter({"it changes the real variables": self.real_calls[0]})
        batches, devices = self.real_calls[0], Counter[int]()
        for tally, device in zip(self._tallies, self._devices):
            launched, others, runs = tally.counts()
            replayed, reasons, batches = replayed + launched, reasons + others, batches + runs
            if device is not None:
                devices[device] += launched + sum(others.values())
        return counts | {
            "calls": replayed + sum(reasons.values()),
            "batches": batches,
            "devices": dict(devices),
            "replayed": replayed,
            "not_replayed_because": dict(reasons),
        }

    def free(self, replicas: list[int]) -> None:
        replicas.clear()
        has_memory = any(copy.has_own_contexts for copy in self._lender.copies)
        self._lender.close(Replica.retire)
        # Theano's functions are full of cycles, and each round lets go of more.
        for _ in range(4 * has_memory):
            if not gc.collect():
                break


def _converted(cell: Any, value: Any) -> Any:
    try:
        return cell.type.filter(value, cell.strict, cell.allow_downcast)
    except Exception:
        return None  # alone, the call gets Theano's own error


def _rows(start: int, stop: int, array: Any) -> Any:
    return array[start:stop].copy()


def _outputs(result: Any) -> list[Any]:
    if isinstance(result, dict):
        return list(result.values())
    return result if isinstance(result, list) else [result]


def _is_close(same_kernels: bool, one: Any, other: Any) -> bool:
    import numpy as np

    if one.shape != other.shape or one.dtype.kind != "f":
        return bool(np.array_equal(one, other))
    step = float(np.finfo(one.dtype).eps)
    slack = (128 * step if same_kernels else step**0.5) * np.abs(one[np.isfinite(one)]).max(
        initial=0
    )
    return bool(np.allclose(one, other, rtol=0, atol=slack, equal_nan=True))
