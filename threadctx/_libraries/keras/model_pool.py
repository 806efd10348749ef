"""Serving one Keras model, on Theano, from many threads."""

from __future__ import annotations

import copy
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._libraries.keras.blame import with_layers
from threadctx._libraries.keras.direct import DirectPredict
from threadctx._libraries.keras.training import Trainer, trainer, view_with
from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.graphs import Cell, cells_of
from threadctx._libraries.theano.locking import call_with
from threadctx._libraries.theano.pool.copies import Options
from threadctx._libraries.theano.pool.function_pool import Served, TheanoPool
from threadctx._libraries.theano.pool.replica import Replica, Session
from threadctx._patching.patches import require_supported
from threadctx._scope import registry
from threadctx._serving.locks import AccessSet, call_with_access, called_by_pool
from threadctx._serving.scheduler import Scheduler
from threadctx._serving.updating import Updating


def _is_generator(x: Any) -> bool:
    return hasattr(x, "__next__") or isinstance(x, sys.modules["keras"].utils.Sequence)


class _Predictor:
    """Predicts through Keras's own code, with `function` in the place of the model's."""

    def __init__(self, model: Any, function: Callable[..., Any], access: AccessSet) -> None:
        self._model, self._function, self._access = model, function, access

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """As `Model.predict`. All the batches of an array see the same weights."""
        predict = self._model_view().predict
        if _is_generator(x):
            return predict(x, *args, **kwargs)  # it may call the pool from another thread
        return call_with_access(self._access, predict, x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        """As `Model.predict_on_batch`."""
        return self._model_view().predict_on_batch(x)

    def predict_generator(self, generator: Any, *args: Any, **kwargs: Any) -> Any:
        """As `Model.predict_generator`. The weights may change between batches."""
        return self._model_view().predict_generator(generator, *args, **kwargs)

    def _model_view(self) -> Any:
        return view_with(self._model, predict_function=partial(self._function))


def _call_batch(scheduler: Scheduler, served: Served, *args: Any) -> Any:
    return scheduler.call(served.job(args, {}))


def _predict_function(model: Any) -> Any:
    """Keras keeps its own after a change of layers, until the model is compiled again."""
    function = getattr(model, "predict_function", None)
    if getattr(function, "_threadctx_outputs", model.outputs) is not model.outputs:
        model.predict_function = None
    model._make_predict_function()
    model.predict_function._threadctx_outputs = model.outputs
    return model.predict_function


def _predict_outdated(owner: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a call that has come to copies of layers that the model no longer has."""
    if (pool := owner()) is not None:
        pool._follow_layers()
    with compile_lock:
        _predict_function(model)
    return call_with(called_by_pool, True, model.predict, *args, **kwargs)


class ModelPool(_Predictor, TheanoPool):
    """`size` copies of a model's predict function, over the model's own weights.

        pool = ModelPool(model, devices="all", replay=True, max_batch_size=64)
        scores = pool.predict(x)  # from any thread

    Calling it, `submit`, `acall`, `map` and `warm_up` all mean `predict`.

    A stateful model's plain predictions run one at a time, on its own states; a `session()` has
    private ones. Training and evaluating use the model itself, and predictions are served between
    their batches. The options are as for `FunctionPool`, and `replay` covers training steps too.
    """

    def __init__(
        self,
        model: Any,
        size: int | None = None,
        *,
        devices: object = None,
        private_streams: bool = False,
        replay: bool = False,
        max_batch_size: int | None = None,
        max_waiting: int | None = None,
        queue_timeout: float | None = None,
        max_memory: int | str | None = None,
    ) -> None:
        require_supported("keras")
        keras = sys.modules.get("keras")
        if keras is None or not isinstance(model, keras.Model):
            raise TypeError("ModelPool takes a keras.Model. For a function, use FunctionPool.")
        if keras.backend.backend() != "theano":
            raise ThreadCtxError("ModelPool needs Keras on Theano. Set KERAS_BACKEND=theano.")
        if not model.built or not model.inputs:
            raise ThreadCtxError(
                "The model does not know its inputs yet. Give its first layer an input_shape, or "
                "predict once before making the pool."
            )
        registry.prepare()
        limits = max_batch_size, max_waiting, queue_timeout, max_memory
        self._options = Options(size, devices, private_streams, replay, *limits)
        self._retired: Scheduler | None = None
        self._build(model)

    def _build(self, model: Any) -> None:
        with compile_lock:
            outputs, function = model.outputs, _predict_function(model)
        TheanoPool.__init__(self, [function], self._options)
        (served,), backend = self._functions, self._theano
        backend.model, backend.outputs = model, outputs
        backend.run_outdated = partial(_predict_outdated, weakref.ref(self), model)
        parts = model, partial(_call_batch, self._scheduler, served), served.access
        super().__init__(*parts)
        is_plain = served.access is self._reading
        self._prepare = DirectPredict(model, _Predictor(*parts).predict, backend.job, is_plain).job
        self._trainer = Trainer(model, backend.real_calls) if self._options.replay else None
        self._state_cells = cells_of(function.function).changed

    def _follow_layers(self) -> None:
        """The last copies stay until the next change, for the calls that are waiting for them."""
        if self._model.outputs is not self._theano.outputs:
            with compile_lock:
                if self._model.outputs is self._theano.outputs or self._scheduler.is_closed:
                    return
                older, self._retired = self._retired, self._scheduler
                self._build(self._model)
            if older is not None:
                older.close(False)

    def _model_view(self) -> Any:
        self._follow_layers()
        return super()._model_view()

    def updating(self) -> Updating:
        """No pool is using the model inside this block, so its weights or layers change as one."""
        self._follow_layers()
        return super().updating()

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """As `Model.predict`. All the batches of an array see the same weights."""
        job = self._prepare((x, *args), kwargs)
        if not job.uses_replica and _is_generator(x):  # only its batches take a place in the pool
            return super().predict(x, *args, **kwargs)
        return self._scheduler.call(job)

    __call__ = predict

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `Model.evaluate`."""
        return call_with(called_by_pool, True, self._model.evaluate, *args, **kwargs)

    def evaluate_generator(self, *args: Any, **kwargs: Any) -> Any:
        """As `Model.evaluate_generator`."""
        return call_with(called_by_pool, True, self._model.evaluate_generator, *args, **kwargs)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `Model.test_on_batch`."""
        return call_with(called_by_pool, True, self._model.test_on_batch, *args, **kwargs)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        """As `Model.fit`."""
        return self._train(self._model.fit, *args, **kwargs)

    def fit_generator(self, *args: Any, **kwargs: Any) -> Any:
        """As `Model.fit_generator`."""
        return self._train(self._model.fit_generator, *args, **kwargs)

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `Model.train_on_batch`."""
        return self._train(self._model.train_on_batch, *args, **kwargs)

    def _train(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        as_pool = call_with, called_by_pool, True, method
        return call_with(trainer, self._trainer, *as_pool, *args, **kwargs)

    def session(self) -> AbstractContextManager[ModelSession]:
        """Lends the model with recurrent states that are private, and start from its own."""
        self._follow_layers()
        return self._session(self._lend)

    def _lend(self, session: Session) -> ModelSession:
        # One prediction at a time, so that the batches of two do not interleave on its states.
        access = AccessSet(self._reading.reads.objects, for_pool=True, exclusive=True)
        function = self._functions[0].in_session(session)
        return ModelSession(self._model, function, access, session, self._state_cells)

    def stats(self) -> dict[str, Any]:
        """As `FunctionPool.stats`. A reason that names an op also names its layer.

        With replay, each step of training counts as a call.
        """
        stats = super().stats()
        for name in ("not_replayed_because", "not_batched_because"):
            reasons = Counter[str]()
            for reason, count in stats[name].items():
                reasons[with_layers(reason, self._model)] += count
            stats[name] = dict(reasons)
        return stats

    def close(self) -> None:
        """Finish the calls that have been made, refuse others, and free the GPU's memory."""
        if self._trainer is not None:
            self._trainer.close()
        if self._retired is not None:
            self._retired.close(False)
        super().close()

    def reset_states(self) -> None:
        """Reset the model's own states. Open sessions keep theirs."""
        access = AccessSet((), self._reading.reads.objects, for_pool=True)
        call_with_access(access, self._model.reset_states)


class ModelSession(_Predictor):
    def __init__(
        self, model: Any, function: Any, access: AccessSet, session: Session, cells: list[Cell]
    ) -> None:
        super().__init__(model, function, access)
        self._session, self._cells = session, cells

    def reset_states(self) -> None:
        """As `Model.reset_states`, for this session's states alone."""
        access = AccessSet(changes=self._cells, for_pool=True)
        values = call_with_access(access, _values_after, self._model.reset_states, self._cells)
        self._session.use_copy(Replica.set_state, values)


def _values_after(change: Callable[[], None], cells: list[Cell]) -> dict[int, Any]:
    """What `change()` would put in the cells, by their ids. They keep what they have."""
    import numpy as np

    before = [cell[0] for cell in cells]
    try:
        for cell in cells:
            cell[0] = copy.deepcopy(cell[0])  # a layer may write in place
        change()
        return {id(cell): np.asarray(cell[0]) for cell in cells}
    finally:
        for cell, value in zip(cells, before):
            cell[0] = value
