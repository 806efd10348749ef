"""Runs each of a Keras model's batches under one lock, and keeps the metrics of its runs apart."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from threadctx._libraries.keras.training import step_for, view_with
from threadctx._libraries.theano.functions import access_for
from threadctx._libraries.theano.locking import call_with
from threadctx._libraries.theano.snapshots import reading
from threadctx._patching.patches import patch, replace, wrap
from threadctx._serving.locks import AccessSet, call_with_access, current_update


class _Run:
    """One call of `fit` or `evaluate`, or of their generator forms."""

    def __init__(self, totals: _Totals, model: Any = None) -> None:
        self.totals, self.model = totals, model
        self.attributes: dict[str, Any] = {}  # a fit's own `history` and `stop_training`


_runs: ContextVar[tuple[_Run, ...]] = ContextVar("threadctx runs", default=())


class _Totals:
    """A model's metrics add up over batches in variables that all its runs share.

    So when a batch belongs to another run than the last, the totals are swapped.
    """

    def __init__(self) -> None:
        self.access = AccessSet(scratch=[object()])
        self.fits: WeakSet[_Run] = WeakSet()
        self._no_run = self._owner = _Run(self)
        self._put_aside: WeakKeyDictionary[_Run, list[tuple[Any, Any]]] = WeakKeyDictionary()

    def callers_run(self) -> _Run | None:
        return next((run for run in _runs.get() if run.totals is self), None)

    def switch_to_caller(self, model: Any) -> None:
        """Call it under a lock of `access`."""
        run = self.callers_run() or self._no_run
        if run is self._owner:
            return
        self._put_aside[self._owner] = [
            (each, each.get_value()) for each in _metric_variables(model)
        ]
        self._owner = run
        for variable, value in self._put_aside.pop(run, ()):
            variable.set_value(value)

    def publish(self, model: Any) -> None:
        """As in Keras, a run leaves its totals for whatever comes next."""
        self.switch_to_caller(model)
        self._put_aside.pop(self._no_run, None)
        self._owner = self._no_run


def _metric_variables(model: Any) -> list[Any]:
    if not hasattr(model, "_get_training_eval_metrics"):  # Keras 2.2
        return [variable for variable, _ in getattr(model, "metrics_updates", ())]
    return [variable for each in model._get_training_eval_metrics() for variable in each.weights]


def _totals_of(model: Any) -> _Totals:
    totals: _Totals | None = vars(model).get("_threadctx_totals")
    return totals or vars(model).setdefault("_threadctx_totals", _Totals())


def _access_of(function: Any, totals: _Totals | None) -> AccessSet:
    """For one of a model's three functions. Its variables and the totals are taken together."""
    if "_threadctx_access" not in vars(function):
        scratch = totals.access.scratch.objects if totals else ()
        function._threadctx_access = access_for(function.function, scratch=scratch)
    access: AccessSet = function._threadctx_access
    return access


@patch("keras", "batches and weights", essential=True)
def guard_batches() -> None:
    """Batches, saving and changes of weights take turns. A run has its own metrics and history."""
    keras = sys.modules["keras"]
    backend = keras.backend.theano_backend
    loops, generators = keras.engine.training_arrays, keras.engine.training_generator
    wrap(loops, "fit_loop", _fit_loop)
    wrap(loops, "test_loop", _test_loop)
    wrap(loops, "predict_loop", _predict_loop)
    wrap(generators, "fit_generator", partial(_as_run, True))
    wrap(generators, "evaluate_generator", partial(_as_run, False))
    wrap(keras.Model, "train_on_batch", partial(_on_batch, "train_function"))
    wrap(keras.Model, "test_on_batch", partial(_on_batch, "test_function"))
    if hasattr(keras.Model, "reset_metrics"):
        wrap(keras.Model, "reset_metrics", lambda reset, model: _batch(model, None, reset, model))
    else:  # Keras 2.2's metrics reset their own variables
        wrap(backend, "set_value", lambda set_one, x, value: _set([x], set_one, x, value))
    for name in ("history", "stop_training"):
        own = property(partial(_get_own, name), partial(_set_own, name))
        replace(keras.Model, name, own, is_new=True)
    wrap(backend, "batch_set_value", _set_together)
    wrap(backend, "batch_get_value", _get_together)
    wrap(keras.engine.saving, "_serialize_model", _save_model)
    wrap(keras.engine.saving, "save_weights_to_hdf5_group", _save_weights)


def _batch(
    model: Any, function: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    totals = _totals_of(model)

    def with_own_totals() -> Any:
        totals.switch_to_caller(model)
        return work(*args, **kwargs)

    access = _access_of(function, totals) if hasattr(function, "function") else totals.access
    return call_with_access(access, with_own_totals)


def _on_batch(
    name: str, method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if getattr(model, name, None) is None and getattr(model, "_is_compiled", False):
        getattr(model, f"_make_{name}")()  # before the lock, which would keep predictions waiting
    function = getattr(model, name, None)
    if (step := step_for(model, function)) is not function:
        _totals_of(model)  # so that the view shares it
        model = view_with(model, train_function=step)
    return _batch(model, function, method, model, *args, **kwargs)


def _as_run(
    is_fit: bool, loop: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    totals = _totals_of(model)
    if totals.callers_run():
        return loop(model, *args, **kwargs)
    run = _Run(totals, model)

    def run_and_publish() -> Any:
        try:
            if is_fit:
                totals.fits.add(run)
            result = loop(model, *args, **kwargs)
        finally:
            totals.fits.discard(run)
            vars(model).update(run.attributes)
        call_with_access(totals.access, totals.publish, model)
        return result

    return call_with(_runs, (*_runs.get(), run), run_and_publish)


def _fit_loop(
    loop: Callable[..., Any], model: Any, function: Any, *args: Any, **kwargs: Any
) -> Any:
    step = partial(_batch, model, function, step_for(model, function))
    return _as_run(True, loop, model, step, *args, **kwargs)


def _test_loop(loop: Callable[..., Any], model: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    run = partial(_as_run, False, loop, model, partial(_batch, model, f, f), *args, **kwargs)
    return _under_one_lock(f, _totals_of(model), kwargs, run)


def _predict_loop(loop: Callable[..., Any], model: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
    return _under_one_lock(f, None, kwargs, partial(loop, model, f, *args, **kwargs))


def _under_one_lock(
    function: Any, totals: _Totals | None, options: dict[str, Any], loop: Callable[[], Any]
) -> Any:
    """Hold one lock for the whole loop, so that all batches see the same weights.

    Skip it with callbacks, which could deadlock by waiting for another thread.
    """
    if options.get("callbacks") or not hasattr(function, "function"):
        return loop()
    return call_with_access(_access_of(function, totals), loop)


def _fits_of(model: Any) -> list[_Run]:
    """The caller's own fit of this model, if it is in one."""
    return [run for run in _runs.get() if run.model is model and run in run.totals.fits]


def _get_own(name: str, model: Any) -> Any:
    for values in (*(run.attributes for run in _fits_of(model)), vars(model)):
        if name in values:
            return values[name]
    raise AttributeError(name)


def _set_own(name: str, model: Any, value: Any) -> None:
    """From outside, every fit can be stopped. Predictions clear the flag, but undo no stop."""
    fits = _fits_of(model)
    if not fits and name == "stop_training" and value:
        fits = list(_totals_of(model).fits.copy())
    for values in (*(run.attributes for run in fits), vars(model)):
        values[name] = value


def _cells(variables: Any) -> list[Any]:
    return [each.container.storage for each in variables if hasattr(each, "container")]


def _set(variables: list[Any], write: Callable[..., None], /, *args: Any) -> None:
    for run in _runs.get():
        if not set(variables).isdisjoint(_metric_variables(run.model)):
            _batch(run.model, None, write, *args)
            return
    call_with_access(AccessSet(changes=_cells(variables), overwrites=True), write, *args)


def _set_together(set_values: Callable[[Any], None], tuples: Any) -> None:
    tuples = list(tuples)
    _set([variable for variable, _ in tuples], set_values, tuples)


def _read(variables: Any, read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return reading(_cells(variables), read, *args, **kwargs)


def _get_together(get_values: Callable[[Any], Any], xs: Any) -> Any:
    variables = list(xs)
    return _read(variables, get_values, variables)


def _save_model(save: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Pickling and copying come this way too."""
    state = getattr(getattr(model, "optimizer", None), "weights", [])
    return _read([*model.weights, *state], save, model, *args, **kwargs)


def _save_weights(save: Callable[..., Any], group: Any, layers: Any) -> Any:
    return _read([each for layer in layers for each in layer.weights], save, group, layers)


@patch("keras", "generator threads")
def share_updates_with_generators() -> None:
    """They belong to the `updating()` block that started them."""
    wrap(sys.modules["keras"].utils.data_utils.SequenceEnqueuer, "start", _start_enqueuer)


def _start_enqueuer(
    start: Callable[..., None], enqueuer: Any, /, *args: Any, **kwargs: Any
) -> None:
    """Puts the generator's threads in the caller's update, or calling the pool would deadlock."""
    update = current_update.get()

    def run() -> None:
        del enqueuer._run
        current_update.set(update)
        enqueuer.executor_fn = lambda _: ThreadPool(enqueuer.workers, current_update.set, (update,))
        enqueuer._run()

    if update is not None and not enqueuer.use_multiprocessing:
        enqueuer._run = run
    start(enqueuer, *args, **kwargs)
