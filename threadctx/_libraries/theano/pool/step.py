"""Replays a function that changes the real variables, as a training step does."""

from __future__ import annotations

from collections import Counter
from typing import Any

from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.functions import access_for
from threadctx._libraries.theano.graphs import Cell
from threadctx._libraries.theano.pool import recordable
from threadctx._libraries.theano.pool.cells import FixedState, Link
from threadctx._libraries.theano.pool.memory import failures, release_frames
from threadctx._libraries.theano.pool.relink import relink
from threadctx._libraries.theano.pool.replayer import Replayer
from threadctx._libraries.theano.pool.replica_contexts import Needs, ReplicaContexts, needs_of
from threadctx._libraries.theano.pool.stages import Stages
from threadctx._scope.scope import gpu_context
from threadctx._serving.locks import call_with_access
from threadctx._serving.replay.cache import NotRecorded, budget_on
from threadctx._serving.replay.policy import Purpose


class Step:
    """Called as `function` is, with a value for each input. It must return a list.

    `counts` has its calls: under None if they were replayed, and otherwise under the reason.
    """

    def __init__(self, function: Any, counts: Counter[str | None]) -> None:
        self._function, self._counts, self._access = function, counts, access_for(function)
        self._copy: _Copy | None = None
        needs = needs_of([function])
        self._skip_reason = recordable.set_up_skip_reason(function, needs)
        if self._skip_reason is None:
            try:
                with compile_lock, gpu_context(needs.contexts[0]):
                    self._stages = Stages(function)
                    self._skip_reason = recordable.skip_reason(self._stages.middle)
                    self._copy = None if self._skip_reason else _Copy(self._stages.middle, needs)
            except failures() as error:
                self._skip_reason = _explain(error)

    def __call__(self, *args: Any) -> Any:
        return call_with_access(self._access, self._call, args)

    def _call(self, args: tuple[Any, ...]) -> Any:
        skip_reason = self._skip_reason
        if self._copy is not None:
            try:
                values = self._stages.values_for(args)
                crossings, reason = self._copy.call(tuple(self._stages.before(values)))
            except failures() as error:
                skip_reason = _explain(error)
                release_frames(error)
                self._copy.follow()  # which frees the state's copies, for the function itself
            else:
                self._counts[reason] += 1
                return self._stages.after(values, crossings)
        # The variables are as they were. If this raises too, the arguments were to blame.
        outputs = self._function(*args)
        self._copy, self._skip_reason = None, skip_reason
        self._counts[skip_reason] += 1
        return outputs


def _explain(error: Exception) -> str:
    text = str(error).partition("\n")[0]
    return text if isinstance(error, NotRecorded) else f"its copy failed ({text:.120})"


class _Copy:
    """The GPU's stage, on a stream of its own. A recording updates the real arrays in place.

    An ordinary call works on copies of them, so one that fails has changed nothing.
    """

    def __init__(self, middle: Any, needs: Needs) -> None:
        own = self._contexts = ReplicaContexts(needs, private=True, mirror=None, records=True)
        self._links: list[Link] = []
        self._state: list[Cell] = []
        self._fixed = FixedState()
        self._function = own.call(relink, middle, self._cell_for, own.adopt_constant)
        budget = budget_on(own.stream.device, 1)
        self._replayer = Replayer(
            self._function, own, self._fixed, self._links, self._state, budget
        )

    def _cell_for(self, spec: Any, real: Cell) -> Cell:
        self._links.append(link := Link(real, self._contexts.view))
        if spec.update is not None:
            self._state.append(link.own)
        return link.own

    def call(self, args: tuple[Any, ...]) -> tuple[list[Any], str | None]:
        """The outputs, and why it was not replayed."""
        self._contexts.wait_for_update()
        if (outputs := self._replayer.replay(args)) is not None:
            return outputs, None
        self.follow()
        views = [cell[0] for cell in self._state]
        for cell in self._state:
            self._fixed.fix(cell, cell[0])
        self._contexts.wait_for_originals()
        try:
            outcome = self._replayer.call(args, {}, self._call_on_copies, Purpose.SERVE)
            if any(cell[0].shape != view.shape for cell, view in zip(self._state, views)):
                raise NotRecorded("it changes the shape of a variable")
            for cell in self._state:
                self._fixed.move_in(cell)
            return outcome
        finally:
            self._contexts.finish()

    def _call_on_copies(self, args: Any, kwargs: dict[str, Any]) -> Any:
        self._fixed.move_out()
        return self._contexts.call(self._function, *args)

    def follow(self) -> None:
        for link in self._links:
            link.follow()
