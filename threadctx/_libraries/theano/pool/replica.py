"""One private copy of a pool's functions, and what ties it to the real variables."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano.functions import call_without_access
from threadctx._libraries.theano.graphs import Cell, cells_of, is_on_gpu
from threadctx._libraries.theano.pool.fixed_state import FixedState
from threadctx._libraries.theano.pool.jobs import QuickReplica
from threadctx._libraries.theano.pool.link import Link
from threadctx._libraries.theano.pool.random_state import RandomCells
from threadctx._libraries.theano.pool.refill import Refill
from threadctx._libraries.theano.pool.relink import relink
from threadctx._libraries.theano.pool.replayer import Replayer
from threadctx._libraries.theano.pool.replica_contexts import (
    ReplicaContexts,
    wait_for_default_streams,
)
from threadctx._serving.locks import is_inside_update
from threadctx._serving.replay.policy import Purpose


def map_outputs(function: Any, result: Any, convert: Callable[[Any], Any]) -> Any:
    """Applies `convert` to each output in `result`, whichever form `function` returns."""
    if isinstance(result, dict) and function.output_keys is not None:
        return {key: convert(value) for key, value in result.items()}
    if isinstance(result, list):
        return [convert(value) for value in result]
    return convert(result)


def unaliased(function: Any) -> Callable[..., Any]:
    """The function, with results that its next call leaves alone."""
    if not any(spec.borrow for spec in function.maker.outputs):
        return function  # type: ignore[no-any-return]
    return lambda *args, **kwargs: map_outputs(function, function(*args, **kwargs), copy.deepcopy)


class PrivateState:
    """A session's values of the variables that the functions update."""

    def __init__(self) -> None:
        self.values: list[Any] = []  # stale while a copy has them in its cells
        self.has_ended = False


class Replica(QuickReplica):
    """Make it with the compile lock held. Use it under a lock of it and of the variables.

    A signal handler may raise between any two steps, so each leaves it fit for the next call.
    `skip_reasons` says for each function why it is not replayed, or has None. The recordings of
    each function may take `budget` bytes.
    """

    def __init__(
        self,
        originals: list[Any],
        own_contexts: ReplicaContexts | None,
        skip_reasons: list[str | None],
        device: int | None,
        budget: int,
    ) -> None:
        self.device, self.has_own_contexts, self._budget = device, bool(own_contexts), budget
        self._own_contexts, self._mirror = (
            own_contexts,
            own_contexts.mirror if own_contexts else None,
        )
        cells = [cells_of(original) for original in originals]
        self._state_ids = {id(cell) for each in cells for cell in each.changed}
        self._random = RandomCells([cell for each in cells for cell in each.random])
        self._state: dict[int, Link] = {}
        self._weights: dict[int, Link] = {}  # without contexts of its own, the real cells serve
        self._returns_gpu = [
            any(is_on_gpu(spec.variable) for spec in original.maker.outputs)
            for original in originals
        ]
        self._fixed = FixedState()
        self.siblings: list[Replica] = []
        self._functions = [self._in_own_contexts(self._link, each) for each in originals]
        self._calls = [unaliased(function) for function in self._functions]
        self._reads_weights = [
            any(id(cell) in self._weights for cell in each.read) for each in cells
        ]
        self.skip_reasons = skip_reasons
        self.counts, self.reseeded = defaultdict(int), self._random.reseeded
        self._replayers = [
            None if skip_reason else self._replayer(function)
            for function, skip_reason in zip(self._functions, skip_reasons)
        ]
        self.quick = [None if self._mirror else each for each in self._replayers]
        self.has_state = bool(self._state)
        replayed = {
            id(cell) for replayer in filter(None, self._replayers) for cell in replayer.state
        }
        refilled = [link.own for link in self._state.values() if id(link.own) in replayed]
        self._not_refilled = [link for link in self._state.values() if id(link.own) not in replayed]
        self._refill = (
            Refill(refilled, self._fixed, own_contexts) if own_contexts and refilled else None
        )

    def _in_own_contexts(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._own_contexts.call(function, *args) if self._own_contexts else function(*args)

    def _replayer(self, function: Any) -> Replayer:
        assert self._own_contexts is not None
        weights = [(link.real, link.seen) for link in self._weights.values()]
        private = [*self._random.own.values(), *(link.own for link in self._state.values())]
        return Replayer(
            function, self._own_contexts, self._fixed, weights, set(map(id, private)), self._budget
        )

    def _link(self, original: Any) -> Any:
        adopt = self._own_contexts.adopt_constant if self._own_contexts else _unchanged
        function = relink(original, self._cell_for, adopt)
        call_without_access(function)
        return function

    def _cell_for(self, spec: Any, real: Cell) -> Cell:
        key, own_contexts = id(real), self._own_contexts
        if key in self._random.own:
            return self._random.cell_for(spec.variable.type, real)
        if key in self._state_ids:
            links = self._state
        elif own_contexts and own_contexts.is_foreign(real[0]):
            links = self._weights
        else:
            return real
        if key not in links:
            source = self._mirror.cell_for(real) if self._mirror else real
            adopt = own_contexts.view if own_contexts else _unchanged
            links[key] = Link(source, adopt, self._outdate if links is self._weights else None)
        return links[key].own

    def _take_up(self, state: PrivateState | None) -> None:
        """Puts a session's `state` in the cells, or with None the real one."""
        if self._mirror:
            self._mirror.catch_up()
        if state is not self.occupant:
            self._make_room_for(state)
        if state is None:
            for link in self._state.values():
                link.follow()
        elif state.has_ended:
            raise ThreadCtxError("This session has ended. Use it inside its `with` block.")

    def _make_room_for(self, state: PrivateState | None) -> None:
        if self.occupant is not None and not self.occupant.has_ended:
            self._fixed.move_out()
            self.occupant.values = [link.own[0] for link in self._state.values()]
        self.occupant = None
        if state is not None:
            for link, value in zip(self._state.values(), state.values):
                link.own[0] = value
            self.occupant = state

    def begin_session(self, state: PrivateState) -> None:
        """Fills the cells with copies of the real state, where recordings expect them if any do."""
        if not self._state:
            return
        self._take_up(None)
        is_refilled = self._refill is not None and self._refill.play()
        links = self._not_refilled if is_refilled else self._state.values()
        if links and self._own_contexts:
            self._own_contexts.wait_for_originals()
        for link in links:
            link.fork()
        if links and self._own_contexts:
            self._own_contexts.finish()
        self.occupant = state

    def set_state(self, state: PrivateState, values: dict[int, Any]) -> None:
        """`values` has NumPy arrays, by the id of the real cell."""
        self._take_up(state)
        for key, value in values.items():
            self._state[key].own[0][...] = value

    def _outdate(self) -> None:
        for replayer in filter(None, self._replayers):
            replayer.is_stale = True

    def _follow_weights(self) -> None:
        for link in self._weights.values():
            if link.real[0] is not link.seen[0]:
                # For all the copies, or each idle one could keep an old set of weights alive.
                for replica in self.siblings:
                    for each in replica._weights.values():
                        each.follow()

    def call(
        self,
        state: PrivateState | None,
        index: int,
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        purpose: Purpose = Purpose.SERVE,
    ) -> Any:
        own_contexts, replayer = self._own_contexts, self._replayers[index]
        if own_contexts and is_inside_update():
            wait_for_default_streams(own_contexts.originals)
        if self.reseeded.any:
            self._in_own_contexts(self._random.follow_seeds)
        if state or self._state or self._mirror:
            self._take_up(state)
        if replayer is None or own_contexts is None:
            self.reason = self.skip_reasons[index]
            if own_contexts is None:
                return self._calls[index](*args, **kwargs or {})
            return self._call_with_own_contexts(index, args, kwargs or {})
        if not kwargs and (outputs := replayer.replay(args)) is not None:
            return replayer.shape_result(outputs)
        self._follow_weights()
        own_contexts.wait_for_originals()  # the real state may be copied next
        earlier, self.reason = self.reason, "it raised an error"
        ordinary = partial(self._call_with_own_contexts, index)
        result, reason = replayer.call(args, kwargs or {}, ordinary, purpose)
        self.reason = reason or earlier
        return result

    def memory(self) -> int:
        return sum(replayer.cache.memory() for replayer in filter(None, self._replayers))

    def function(self, index: int) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call(None, index, args, kwargs)

    def _call_with_own_contexts(self, index: int, args: Any, kwargs: dict[str, Any]) -> Any:
        own_contexts = self._own_contexts
        assert own_contexts is not None
        self._fixed.move_out()
        reads_originals = self.occupant is None or self._reads_weights[index]
        if (args or kwargs) and any(map(own_contexts.is_foreign, (*args, *kwargs.values()))):
            args = [own_contexts.adopt_argument(value) for value in args]
            kwargs = {name: own_contexts.adopt_argument(value) for name, value in kwargs.items()}
            reads_originals = True
        if reads_originals:
            self._follow_weights()
            own_contexts.wait_for_originals()
        try:
            result = own_contexts.call(self._calls[index], *args, **kwargs)
            if self._returns_gpu[index]:
                return map_outputs(self._functions[index], result, own_contexts.give_back)
            return result
        finally:
            if reads_originals:  # so that the caller may change or free them now
                own_contexts.finish()


def _unchanged(value: Any) -> Any:
    return value
