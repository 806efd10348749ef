"""Replays one function on one copy, and records it when that is safe and worth it."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from threadctx._libraries.theano.graphs import Cell, is_on_gpu
from threadctx._libraries.theano.pool import recordable
from threadctx._libraries.theano.pool.fixed_state import FixedState
from threadctx._libraries.theano.pool.memory import gpu_refusals, release_frames
from threadctx._libraries.theano.pool.recorder import NotRecorded, record
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts
from threadctx._serving.admission import MOST_RECORDINGS, Admission
from threadctx._serving.replay import FLAGGED, MISSED, MOST_ARGUMENTS, Replays

_MOST_KEYED_BYTES = 256
_MOST_FED_BYTES = 64 << 20
_PART_OF_CHANGE = 0.01


class Player:
    """`weights` pairs the cell of each real weight with a cell of the value that the copy last saw.

    `private` holds the ids of the cells that are the copy's own state.
    """

    def __init__(
        self,
        function: Any,
        own_contexts: ReplicaContexts,
        fixed: FixedState,
        weights: list[tuple[Cell, Cell]],
        private: set[int],
        budget: int,
    ) -> None:
        self._budget, self.last_reason = budget, ""
        self._function, self._own_contexts, self._fixed = function, own_contexts, fixed
        maker = function.maker
        inputs = list(zip(maker.inputs, maker.fgraph.inputs, function.input_storage))
        self._containers = [container for spec, _, container in inputs if not spec.implicit]
        self._fed = [recordable.is_only_uploaded(v) for spec, v, _ in inputs if not spec.implicit]
        kept = [(is_on_gpu(v), container.storage) for spec, v, container in inputs if spec.implicit]
        self._hidden = [cell for on_gpu, cell in kept if not on_gpu]
        self.state = [cell for on_gpu, cell in kept if on_gpu and id(cell) in private]
        self.replays = Replays(own_contexts.weights_stream, weights, self._hidden)
        self.reasons: Counter[str] = Counter()
        self._admission = Admission()
        self.shape_result = _result_shaper(function)

    def after_miss(
        self, outcome: object, args: Any, kwargs: Any, ordinary: Callable[..., Any]
    ) -> Any:
        """Finishes a call for which `replays.play` gave MISSED or FLAGGED.

        `ordinary(args, kwargs)` makes it the ordinary way.
        """
        reason = "it has keyword or default arguments"
        if outcome is MISSED and not kwargs and len(args) == len(self._containers):
            try:
                arrays, key = self._standardize(args)
            except NotRecorded as refusal:
                reason = str(refusal)
            else:
                outcome = self._play_again(arrays)
                if outcome is MISSED:
                    if (refusal_text := self._admission.refusal(key)) is None:
                        return self._call_and_record(args, arrays, key, ordinary)
                    reason = refusal_text
                elif outcome is not FLAGGED:
                    return self.shape_result(outcome)
        if outcome is FLAGGED:
            reason = "an index was out of bounds"  # the ordinary call raises Theano's own error
            for buffer, before in self.replays.recent[0].owner.undo:
                buffer[...] = before
        self._count(reason)
        return self._call_with_room(ordinary, args, kwargs)

    def _count(self, reason: str) -> None:
        self.reasons[reason] += 1
        self.last_reason = reason

    def _call_with_room(self, ordinary: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Recordings give their memory up to a call that needs it."""
        try:
            return ordinary(args, kwargs)
        except failures() as error:
            is_memory = isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error)
            if not is_memory or not self.replays.recent:
                raise
            self._drop_all_but(0)
            if self.state:  # it may have been half changed
                raise
        return ordinary(args, kwargs)

    def _standardize(self, args: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The arguments as Theano would convert them, and all that a recording depends on."""
        import numpy as np

        try:
            arrays = tuple(
                np.asarray(c.type.filter(arg, c.strict, c.allow_downcast), order="C")
                for c, arg in zip(self._containers, args)
            )
        except (TypeError, ValueError):
            raise NotRecorded("Theano does not take the arguments") from None
        if any(arg is None for arg in args) or len(args) + len(self._hidden) > MOST_ARGUMENTS:
            raise NotRecorded("it has too many arguments, or None is one")
        keyed = [array for array, fed in zip(arrays, self._fed) if not fed]
        keyed += [np.asarray(cell[0]) for cell in self._hidden]
        if any(array.nbytes > _MOST_KEYED_BYTES for array in keyed):
            raise NotRecorded("the host computes with the values in an array")
        if sum(array.nbytes for array in arrays) > _MOST_FED_BYTES:
            raise NotRecorded("its arguments are too large to be worth it")
        shapes = [each.shape for each in (*arrays, *keyed, *(cell[0] for cell in self.state))]
        return arrays, (*shapes, *(array.tobytes() for array in keyed))

    def _play_again(self, arrays: tuple[Any, ...]) -> Any:
        if self.replays.stale:  # a weight has moved
            self.replays.stale = False
            self._drop_all_but(0)
        if not self.replays.recent:
            return MISSED
        for cell in self.state:
            self._fixed.move_in(cell)
        return self.replays.play(arrays)

    def _drop_all_but(self, count: int) -> None:
        if len(self.replays.recent) > count:
            del self.replays.recent[count:]
            self._admission.note_drop(self.replays.launched)

    def _call_and_record(
        self, args: Any, arrays: Any, key: Any, ordinary: Callable[..., Any]
    ) -> Any:
        """The answer, and the state afterwards, are those of the ordinary call."""
        self._fixed.move_out()
        reason = "it was being recorded"
        try:
            before = [cell[0].copy() for cell in self.state]
        except failures():
            self._count("there was no memory to record it")
            return ordinary(args, {})
        try:
            result = self._call_with_room(ordinary, [array.copy() for array in arrays], {})
            after = [cell[0] for cell in self.state]
            try:
                self._record_and_check(
                    args, arrays, before, _as_list(self._function, result), after
                )
            except failures() as error:
                reason = str(error) if isinstance(error, NotRecorded) else "recording it failed"
                self._admission.note_failure(key, reason)
                release_frames(error)  # they hold the recording, whose memory the next call needs
            finally:
                for cell, value in zip(self.state, after):
                    cell[0] = value
        finally:
            self._count(reason)
        return result

    def _record_and_check(
        self, args: Any, arrays: Any, before: list[Any], results: list[Any], after: list[Any]
    ) -> None:
        import numpy as np

        function, own_contexts = self._function, self._own_contexts
        for cell, value in zip(self.state, before):
            cell[0] = value
            self._fixed.move_in(cell)
        arguments = [
            (array, fed, arg if type(arg) is int and not fed else None)
            for arg, array, fed in zip(args, arrays, self._fed)
        ]
        arguments += [(np.asarray(cell[0], order="C"), False, None) for cell in self._hidden]
        replay = record(
            function,
            lambda *staged: _as_list(function, own_contexts.call(function, *staged)),
            own_contexts.context,
            arguments,
            len(arrays),
            self.state,
        )
        trial = Replays(own_contexts.weights_stream, (), self._hidden)
        trial.recent.append(replay)
        outputs = trial.play(arrays)
        if not (
            isinstance(outputs, list)
            and all(map(_agree, outputs, results))
            and _changed_alike(before, [cell[0] for cell in self.state], after)
        ):
            raise NotRecorded("its recording gave another answer")
        self.replays.recent.insert(0, replay)
        totals = accumulate(each.owner.graph.size() for each in self.replays.recent)
        self._drop_all_but(
            min(max(sum(total <= self._budget for total in totals), 1), MOST_RECORDINGS)
        )


def failures() -> tuple[type[Exception], ...]:
    """What comes of a lack of memory, or of zeros read in a capture. Others pass through."""
    from_ops = ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError
    return NotRecorded, *gpu_refusals(), *from_ops


def _agree(found: Any, expected: Any) -> bool:
    """Kernels that add atomically differ a little from run to run."""
    import numpy as np

    found, expected = np.asarray(found), np.asarray(expected)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if found.dtype.kind != "f":
        return bool(np.array_equal(found, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    slack = 16 * np.finfo(found.dtype).eps * scale
    return bool(np.allclose(found, expected, rtol=0, atol=slack, equal_nan=True))


def _changed_alike(before: list[Any], found: list[Any], expected: list[Any]) -> bool:
    """An optimiser magnifies the rounding of a gradient that is about 0, so a variable may differ
    by a small part of the whole change.
    """
    import numpy as np

    error = change = 0.0
    for arrays in zip(before, found, expected):
        old, new, right = map(np.asarray, arrays)
        is_float = right.dtype.kind == "f"
        if not _agree(new, right):
            error += np.square(new - right, dtype=float).sum() if is_float else np.inf
        change += np.nansum(np.square(right - old, dtype=float)) if is_float else 0
    return bool(error <= _PART_OF_CHANGE**2 * change and np.isfinite(error))


def _as_list(function: Any, result: Any) -> list[Any]:
    if function.return_none:
        return []
    if function.output_keys is not None:
        return [result[key] for key in function.output_keys]
    return [result] if function.unpack_single else result


def _result_shaper(function: Any) -> Callable[[Any], Any]:
    """The opposite of _as_list."""
    keys = function.output_keys
    if function.return_none:
        return lambda outputs: None
    if keys is not None:
        return lambda outputs: dict(zip(keys, outputs))
    return operator.itemgetter(0) if function.unpack_single else list
