"""One private copy of a pool's functions, and what ties it to the real variables."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano.graphs import Cell, cells_of
from threadctx._libraries.theano.pool.cells import FixedState, Link
from threadctx._libraries.theano.pool.jobs import Job, QuickReplica
from threadctx._libraries.theano.pool.random_state import RandomCells
from threadctx._libraries.theano.pool.relink import relink
from threadctx._libraries.theano.pool.replayer import Replayer
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts
from threadctx._libraries.theano.pool.results import map_outputs, unaliased
from threadctx._serving.replay.policy import Purpose
from threadctx._serving.scheduler import Scheduler


class Session:
    """Private values of the variables that the functions update, on one copy.

    Others may use that copy between its calls.
    """

    def __init__(self, scheduler: Scheduler, slot: object) -> None:
        self._call_on = partial(scheduler.call_on, slot)
        self.values: list[Any] = []  # stale while the copy has them in its cells
        self.has_ended = False

    def use_copy(self, method: Callable[..., Any], *args: Any) -> None:
        """Calls `method(replica, self, ...)`, which counts as no call."""
        self._call_on(Job(), lambda replica, _: [method(replica, self, *args)])

    def call(self, number: int, /, *args: Any, **kwargs: Any) -> Any:
        job = Job(number, args, self)
        if kwargs:
            job.whole = lambda replica: replica.call(number, args, self, kwargs)
        return self._call_on(job)


class Replica(QuickReplica):
    """Make it with the compile lock held. Use it under a lock of it and of the variables.

    A signal handler may raise between any two steps, so each leaves it fit for the next call.
    `skip_reasons` says for each function why it is not replayed, or has None. The recordings of
    each function may take `budget` bytes. `siblings` will hold all the copies on its GPU.
    """

    def __init__(
        self,
        originals: list[Any],
        contexts: ReplicaContexts,
        skip_reasons: list[str | None],
        budget: int,
        siblings: list[Replica],
    ) -> None:
        self.contexts, self._skip_reasons, self._siblings = contexts, skip_reasons, siblings
        cells = [cells_of(original) for original in originals]
        self._state_ids = {id(cell) for each in cells for cell in each.changed}
        self._random = RandomCells([cell for each in cells for cell in each.random])
        self._state: dict[int, Link] = {}
        self._weights: dict[int, Link] = {}  # without contexts of its own, the real cells serve
        self._fixed = FixedState()
        self.mirror, self.reseeded = contexts.mirror, self._random.reseeded
        functions = [
            contexts.call(relink, each, self._cell_for, contexts.adopt_constant)
            for each in originals
        ]
        self._calls = list(map(unaliased, functions))
        self._reads_weights = [
            any(id(cell) in self._weights for cell in each.read) for each in cells
        ]
        weights = list(self._weights.values())
        private = [*self._random.own.values(), *(link.own for link in self._state.values())]
        self.replayers = [
            None if reason else Replayer(function, contexts, self._fixed, weights, private, budget)
            for function, reason in zip(functions, skip_reasons)
        ]
        self.counts, self.has_state = defaultdict(int), bool(self._state)

    def _cell_for(self, spec: Any, real: Cell) -> Cell:
        if id(real) in self._random.own:
            return self._random.cell_for(spec.variable.type, real)
        links = self._state if id(real) in self._state_ids else self._weights
        if links is self._weights and not self.contexts.is_foreign(real[0]):
            return real
        if id(real) not in links:
            source = self.mirror.cell_for(real) if self.mirror else real
            links[id(real)] = Link(source, self.contexts.view)
        return links[id(real)].own

    def catch_up(self, session: Session | None) -> None:
        """Follows the real variables, and fills the cells with a session's state or the real."""
        self.contexts.wait_for_update()
        if self.reseeded.any:
            self.contexts.call(self._random.follow_seeds)
        if self.mirror:
            self.mirror.catch_up()
        if session is not self.occupant:
            self._make_room_for(session)
        if session is None:
            for link in self._state.values():
                link.follow()
        elif session.has_ended:
            raise ThreadCtxError("This session has ended. Use it inside its `with` block.")

    def _make_room_for(self, session: Session | None) -> None:
        if self.occupant is not None and not self.occupant.has_ended:
            self._fixed.move_out()
            self.occupant.values = [link.own[0] for link in self._state.values()]
        self.occupant = None
        if session is not None:
            for link, value in zip(self._state.values(), session.values):
                link.own[0] = value
            self.occupant = session

    def begin_session(self, session: Session) -> None:
        """Fills the cells with copies of the real state, where recordings expect them if any do."""
        if not self._state:
            return
        self.catch_up(None)
        cells = [link.own for link in self._state.values()]
        replayed = [cell for cell in cells if id(cell) in self._fixed.cells]
        if replayed and self._fixed.refill(replayed, self.contexts):
            cells = [cell for cell in cells if id(cell) not in self._fixed.cells]
        if cells:
            self.contexts.wait_for_originals()
            for cell in cells:
                cell[0] = copy.deepcopy(cell[0])
            self.contexts.finish()
        self.occupant = session

    def set_state(self, session: Session, values: dict[int, Any]) -> None:
        """`values` has NumPy arrays, by the id of the real cell."""
        self.catch_up(session)
        for key, value in values.items():
            self._state[key].own[0][...] = value

    def _follow_weights(self) -> None:
        for link in self._weights.values():
            if link.real[0] is not link.seen[0]:
                # For all the copies, or each idle one could keep an old set of weights alive.
                for replica in self._siblings:
                    for each in replica._weights.values():
                        each.follow()

    def call_slowly(self, number: int, args: Sequence[Any], kwargs: Any, purpose: Purpose) -> Any:
        self._follow_weights()
        if (replayer := self.replayers[number]) is None:
            self.reason = self._skip_reasons[number]
            return self._call_ordinarily(number, args, kwargs)
        self.contexts.wait_for_originals()  # the real state may be copied next
        earlier, self.reason = self.reason, "it raised an error"
        ordinary = partial(self._call_ordinarily, number)
        result, reason = replayer.call(args, kwargs, ordinary, purpose)
        self.reason = reason or earlier
        return result

    def memory(self) -> int:
        return sum(replayer.cache.memory() for replayer in filter(None, self.replayers))

    def function(self, number: int) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.call(number, args, None, kwargs)

    def _call_ordinarily(self, number: int, args: Any, kwargs: dict[str, Any]) -> Any:
        contexts = self.contexts
        if not contexts.originals:
            return self._calls[number](*args, **kwargs)
        self._fixed.move_out()
        reads_originals = self.occupant is None or self._reads_weights[number]
        if any(map(contexts.is_foreign, (*args, *kwargs.values()))):
            args = [contexts.adopt_argument(value) for value in args]
            kwargs = {name: contexts.adopt_argument(value) for name, value in kwargs.items()}
            reads_originals = True
        if reads_originals:
            contexts.wait_for_originals()
        try:
            result = contexts.call(self._calls[number], *args, **kwargs)
            return map_outputs(result, contexts.give_back)
        finally:
            if reads_originals:  # so that the caller may change or free them now
                contexts.finish()
