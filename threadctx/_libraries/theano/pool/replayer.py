"""Replays one function on one copy, and records it when the policy says so."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

from threadctx._libraries.theano.graphs import Cell, is_on_gpu
from threadctx._libraries.theano.pool import recordable
from threadctx._libraries.theano.pool.cells import FixedState, Link
from threadctx._libraries.theano.pool.jobs import Lookup, all_same
from threadctx._libraries.theano.pool.memory import failures, release_frames
from threadctx._libraries.theano.pool.recorder import Recording, record
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts
from threadctx._libraries.theano.pool.results import as_list, changed_alike, is_close, shaper_for
from threadctx._serving.replay.cache import BEING_RECORDED, NO_MEMORY, GraphCache, NotRecorded
from threadctx._serving.replay.policy import Action, Purpose, Safety

_MAX_ARGUMENT_BYTES = 64 << 20


class Replayer(Lookup):
    """`private` has the cells that are the copy's own state. Recordings end when a link moves."""

    def __init__(
        self,
        function: Any,
        contexts: ReplicaContexts,
        fixed: FixedState,
        links: list[Link],
        private: list[Cell],
        budget: int,
    ) -> None:
        self.cache = GraphCache[Recording](budget)
        super().__init__(self.cache.recordings)
        self._function, self._contexts, self._fixed, self._links = function, contexts, fixed, links
        maker, private_ids = function.maker, set(map(id, private))
        inputs = list(zip(maker.inputs, maker.fgraph.inputs, function.input_storage))
        self._containers = [container for spec, _, container in inputs if not spec.implicit]
        self.fed = [recordable.is_only_uploaded(v) for spec, v, _ in inputs if not spec.implicit]
        kept = [(is_on_gpu(v), container.storage) for spec, v, container in inputs if spec.implicit]
        self.hidden = [cell for on_gpu, cell in kept if not on_gpu]
        self.state = [cell for on_gpu, cell in kept if on_gpu and id(cell) in private_ids]
        fixed.cells.update({id(cell): cell for cell in self.state})
        self.weights, self.shape_result = [], shaper_for(function)

    def call(
        self, args: Any, kwargs: Any, ordinary: Callable[..., Any], purpose: Purpose
    ) -> tuple[Any, str | None]:
        """For a call that `replay` did not answer: its result, and why it was not replayed.

        `ordinary(args, kwargs)` makes it the ordinary way.
        """
        if not all_same(self.weights):
            self.cache.keep_newest(0)
        self.weights = [(link.real, link.seen) for link in self._links]
        try:
            converted, key = self._convert(args, kwargs)
        except NotRecorded as refusal:
            reason = str(refusal)
        else:
            action = self.cache.action_for(key, Safety.SAFE, purpose)
            if action is Action.RECORD:
                return self._call_and_record(converted, key, ordinary)
            reason = self.cache.skip_reason(key)
            if action is Action.REPLAY:
                for cell in self.state:
                    self._fixed.move_in(cell)
                if (outputs := self.launch(self.cache.recordings[key], converted)) is not None:
                    return self.shape_result(outputs), None
                reason = "an index was out of bounds"  # the ordinary call raises Theano's own error
        return self._call_with_room(ordinary, args, kwargs), reason

    def _call_with_room(self, ordinary: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Recordings give their memory up to a call that needs it."""
        try:
            return ordinary(args, kwargs)
        except failures() as error:
            is_memory = isinstance(error, MemoryError) or "OUT_OF_MEMORY" in str(error)
            if not is_memory or not self.cache.recordings:
                raise
            self.cache.keep_newest(0)
            if self.state:  # it may have been half changed
                raise
        return ordinary(args, kwargs)

    def _convert(self, args: Any, kwargs: Any) -> tuple[list[Any], Hashable]:
        """The arguments as Theano would convert them, and the key of their recording."""
        import numpy as np

        if kwargs or len(args) != len(self._containers):
            raise NotRecorded("it has keyword or default arguments")
        if any(arg is None for arg in args):
            raise NotRecorded("None is one of its arguments")
        try:
            arrays = [
                np.asarray(c.type.filter(arg, c.strict, c.allow_downcast), order="C")
                for c, arg in zip(self._containers, args)
            ]
        except (TypeError, ValueError):
            raise NotRecorded("Theano does not take the arguments") from None
        if sum(array.nbytes for array in arrays) > _MAX_ARGUMENT_BYTES:
            raise NotRecorded("its arguments are too large to be worth it")
        # An int stays one, so that `replay` finds the key without converting it.
        converted = [
            arg if type(arg) is int and not is_fed else array
            for arg, array, is_fed in zip(args, arrays, self.fed)
        ]
        hidden = [[np.asarray(cell[0], order="C")] for cell in self.hidden]
        if (key := self.key_of(converted, hidden)) is None:
            raise NotRecorded("the host computes with the values in an array")
        return converted, key

    def _call_and_record(
        self, args: list[Any], key: Hashable, ordinary: Callable[..., Any]
    ) -> tuple[Any, str]:
        """The answer, and the state afterwards, are those of the ordinary call."""
        self._fixed.move_out()
        try:
            before = [cell[0].copy() for cell in self.state]
        except failures():
            self.cache.note_failure(key, reason := NO_MEMORY)
            return ordinary(args, {}), reason
        result = self._call_with_room(ordinary, list(map(copy.copy, args)), {})
        after, reason = [cell[0] for cell in self.state], BEING_RECORDED
        try:
            self.cache.add(key, self._record_and_check(args, before, result, after))
        except failures() as error:
            reason = str(error) if isinstance(error, NotRecorded) else "recording it failed"
            self.cache.note_failure(key, reason)
            release_frames(error)  # they hold the recording, whose memory the next call needs
        finally:
            for cell, value in zip(self.state, after):
                cell[0] = value
        return result, reason

    def _record_and_check(
        self, args: list[Any], before: list[Any], result: Any, after: list[Any]
    ) -> Recording:
        for cell, value in zip(self.state, before):
            cell[0] = value
            self._fixed.move_in(cell)
        recording = record(self._function, self._contexts, args, self.fed, self.state)
        outputs = self.launch(recording, args)
        if not (
            outputs is not None
            and all(map(is_close, outputs, as_list(result)))
            and changed_alike(before, [cell[0] for cell in self.state], after)
        ):
            raise NotRecorded("its recording gave another answer")
        return recording
