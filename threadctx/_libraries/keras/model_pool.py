"""Serving one Keras model, on Theano, from many threads."""

from __future__ import annotations

import copy
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from threadctx._core.errors import ThreadCtxError
from threadctx._libraries.keras.blame import with_layers
from threadctx._libraries.keras.direct import DirectPredict
from threadctx._libraries.keras.training import Trainer, trainer, view_with
from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.graphs import Cell, cells_of
from threadctx._libraries.theano.pool.back_end import Copies, Job
from threadctx._libraries.theano.pool.function_pool import FunctionPool
from threadctx._libraries.theano.pool.replica import Replica
from threadctx._patching.patches import require_supported
from threadctx._scopes import registry
from threadctx._serving.access import AccessSet, call_with, call_with_access, called_by_pool
from threadctx._serving.pool import Pool
from threadctx._serving.updating import Updating


def _batch_size_of(*args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """The batch size among `predict`'s arguments, and whether the rest are defaults."""
    names = ("batch_size", "verbose")
    options = dict(zip(names, args), **kwargs)
    is_plain = len(options) == len(args) + len(kwargs) and options.keys() <= set(names)
    return options.get("batch_size"), is_plain and not options.get("verbose")


def _is_generator(x: Any) -> bool:
    return hasattr(x, "__next__") or isinstance(x, sys.modules["keras"].utils.Sequence)


class _Predictor:
    def __init__(self, model: Any, function: Any, access: AccessSet, direct: DirectPredict) -> None:
        self._model, self._function, self._access, self._direct = model, function, access, direct
        self._call = getattr(function, "function", None)  # none if it changes the model's states

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """As `Model.predict`. All the batches of an array see the same weights."""
        size, is_plain = _batch_size_of(*args, **kwargs) if args or kwargs else (None, True)
        direct = self._direct
        if is_plain and self._call and (arrays := direct.inputs_of(x, size)):
            if direct.is_one_batch(arrays, size):
                return direct.one_batch(self._call, arrays)
            return call_with_access(self._access, direct.in_batches, self._call, arrays, size)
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

    def _model_view(self, function: Any = None) -> Any:
        return view_with(self._model, predict_function=partial(function or self._function))


def _prepare(
    predictor: _Predictor, copies: Copies, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Job:
    direct = predictor._direct
    is_plain = len(args) == 1 and not kwargs and predictor._call
    if (
        is_plain
        and (arrays := direct.inputs_of(args[0], None))
        and direct.is_one_batch(arrays, None)
    ):
        return copies.job(0, [*arrays, *direct.phase], partial(direct.finish, len(arrays[0])))
    return Job(whole=partial(predictor.predict, *args, **kwargs))


class ModelPool(_Predictor, Pool[Any]):
    """`size` copies of a model's predict function, over the model's own weights.

        pool = ModelPool(model, 8, devices="all", replay=True, max_batch_size=64)
        scores = pool.predict(x)  # from any thread

    Calling it, `submit`, `acall`, `map` and `warm_up` all mean `predict`.

    A stateful model's plain predictions run one at a time, on its own states; a `session()` has
    private ones. Training and evaluating use the model itself, and predictions are served between
    their batches. The options are as for `FunctionPool`, and `replay` covers training steps too.
    """

    def __init__(
        self,
        model: Any,
        size: int,
        *,
        devices: object = None,
        private_streams: bool = False,
        replay: bool = False,
        max_batch_size: int | None = None,
        max_waiting: int | None = None,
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
        with compile_lock:
            model._make_predict_function()
            function = model.predict_function
        options: Any = {"max_batch_size": max_batch_size, "max_waiting": max_waiting}
        pool = self._pool = FunctionPool(
            function,
            size,
            devices=devices,
            private_streams=private_streams,
            replay=replay,
            **options,
        )
        parts = model, pool._calls[0], pool._access_sets[0], DirectPredict(model)
        super().__init__(*parts)
        # It serves through the function's pool, and differs only in how a call is prepared.
        shared = "_dispatcher", "_back_end", "_most_rows", "_most_waiting"
        vars(self).update({name: vars(pool)[name] for name in shared})
        plain, self._trainer = _Predictor(*parts), Trainer(model) if replay else None
        self._prepare, self._plainly = partial(_prepare, plain, pool._copies), plain.predict

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """As `Model.predict`. All the batches of an array see the same weights."""
        if self._pool._is_queued and (type(x) is self._direct.array or not _is_generator(x)):
            return self._dispatcher.call_lazily(self._plainly, self._prepare, (x, *args), kwargs)
        return self._plainly(x, *args, **kwargs)

    __call__ = predict

    def predict_on_batch(self, x: Any) -> Any:
        """As `Model.predict_on_batch`."""
        return self._model_view(self._pool[0]).predict_on_batch(x)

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

    @contextmanager
    def session(self) -> Iterator[ModelSession]:
        """Lends the model with recurrent states that are private, and start from its own."""
        pool = self._pool
        with pool._session(lambda *place: place) as (seat, state):
            # One prediction at a time, so that the batches of two do not interleave on its states.
            access = AccessSet(pool._reading.reads.objects, (), [state], for_pool=True)
            function = pool._callable(seat, state)
            set_state = partial(pool._lender.call, seat, Replica.set_state, state)
            cells = cells_of(pool._originals[0]).changed
            reset = partial(_reset_states, self._model, cells, set_state)
            yield ModelSession(self._model, function, access, self._direct, reset)

    def stats(self) -> dict[str, Any]:
        """As `FunctionPool.stats`. A reason that names an op also names its layer.

        With replay, each step of training counts as a call.
        """
        stats, steps = super().stats(), Counter[Any](self._trainer.counts if self._trainer else ())
        for name in ("calls", "batches"):
            stats[name] += sum(steps.values())
        stats["replayed"] += steps.pop(None, 0)
        reasons = Counter[str]()
        for reason, count in (steps + Counter(stats["not_replayed_because"])).items():
            reasons[with_layers(reason, self._model)] += count
        return stats | {"not_replayed_because": dict(reasons)}

    def close(self) -> None:
        """Finish the calls that have been made, refuse others, and free the GPU's memory."""
        if self._trainer is not None:
            self._trainer.close()
        super().close()

    def updating(self) -> Updating:
        """No pool is using the weights inside this block, so they can change as one."""
        return self._pool.updating()

    def reset_states(self) -> None:
        """Reset the model's own states. Open sessions keep theirs."""
        with self.updating():
            self._model.reset_states()


class ModelSession(_Predictor):
    def __init__(
        self,
        model: Any,
        function: Any,
        access: AccessSet,
        direct: DirectPredict,
        reset: Callable[[], None],
    ) -> None:
        super().__init__(model, function, access, direct)
        self._reset = reset

    def reset_states(self) -> None:
        """As `Model.reset_states`, for this session's states alone."""
        self._reset()


def _reset_states(model: Any, cells: list[Cell], set_state: Callable[[Any], None]) -> None:
    access = AccessSet(changes=cells, for_pool=True)
    set_state(call_with_access(access, _values_after, model.reset_states, cells))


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
