"""Keras builds lazily, often far from the scope that a model was made in, and not for threads."""

from __future__ import annotations

import copy
import sys
import threading
from collections import UserList
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from threadctx._libraries.theano import names, placement
from threadctx._libraries.theano.compiling import compile_lock, hold_lock_in
from threadctx._libraries.theano.locking import call_with
from threadctx._libraries.theano.names import Name
from threadctx._patching.patches import patch, replace, wrap
from threadctx._scope import entries
from threadctx._serving.locks import call_with_access

_FUNCTIONS = ("train_function", "test_function", "predict_function")
_NOWHERE: Any = object()

_made_on: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # layer -> the GPU of its scope
_called_on: WeakKeyDictionary[Any, Name] = WeakKeyDictionary()


@patch("keras", "building and compiling", essential=True)
def guard_building() -> None:
    """They hold `compile_lock`, and keep a model on its GPU."""
    keras = sys.modules["keras"]
    wrap(keras.layers.Layer, "__init__", _remember_scope)
    wrap(keras.layers.Layer, "__call__", _locked(_call_layer))
    wrap(keras.Model, "compile", _locked(_at_home))
    for name in _FUNCTIONS:
        wrap(keras.Model, f"_make_{name}", partial(_make_function, name))
    wrap(keras.Model, "_standardize_user_data", _standardize)
    replace(keras.Model, "__deepcopy__", _copy_at_home, is_new=True)
    hold_lock_in(keras.backend.theano_backend, "get_uid")
    # These put `custom_objects` in a global table while they run.
    hold_lock_in(keras.engine.saving, "_deserialize_model")
    hold_lock_in(keras.utils.generic_utils, "deserialize_keras_object")


def _locked(function: Callable[..., Any]) -> Callable[..., Any]:
    return partial(call_with_access, compile_lock.access, function)


def _remember_scope(init: Callable[..., None], layer: Any, /, *args: Any, **kwargs: Any) -> None:
    init(layer, *args, **kwargs)
    if entries.is_bound():
        _made_on[layer] = entries.bound_device()


def _at_home(method: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What a model makes later, such as its optimiser's state, goes where its weights are."""
    found = placement.names_among(model.weights) if placement.is_following() else []
    if not found:
        return method(model, *args, **kwargs)
    return call_with(placement.home, found[0], method, model, *args, **kwargs)


def _copy_at_home(model: Any, memo: dict[int, Any]) -> Any:
    """Keras copies a model by saving and loading it, which would put it on the scope's GPU."""
    duplicate = memo[id(model)] = object.__new__(type(model))
    _at_home(lambda _: duplicate.__setstate__(copy.deepcopy(model.__getstate__(), memo)), model)
    return duplicate


def _call_layer(
    call: Callable[..., Any], layer: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    name = next(_places_for(layer, inputs), _NOWHERE) if placement.is_following() else _NOWHERE
    if name is _NOWHERE:
        return call(layer, inputs, *args, **kwargs)
    _called_on[layer] = name
    return call_with(placement.home, name, call, layer, inputs, *args, **kwargs)


def _places_for(layer: Any, inputs: Any) -> Iterator[Name]:
    """Where the layer's weights and random state should go, best first."""
    if getattr(layer, "built", False):
        yield from placement.names_among(layer.weights)
    if placement.home.get(_NOWHERE) is not _NOWHERE:  # a layer of a model that is being called
        yield placement.home.get()
    if layer in _made_on:
        yield names.name_on(_made_on[layer])
    if entries.is_bound():
        yield placement.current_name()
    for tensor in inputs if isinstance(inputs, (list, tuple)) else [inputs]:
        source = getattr(tensor, "_keras_history", [None])[0]
        if source is not None and source in _called_on:
            yield _called_on[source]


def _make_function(name: str, make: Callable[[Any], None], model: Any) -> None:
    if getattr(model, name, None) is not None:
        return make(model)  # it has nothing to build, and must not wait for another's compiling
    call_with_access(compile_lock.access, _at_home, make, model)


def _standardize(standardize: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A model with no input shape is built and compiled in here, by its first call."""
    for name in _FUNCTIONS:
        if getattr(model, name, None) is not None:
            return standardize(model, *args, **kwargs)
    return call_with_access(compile_lock.access, standardize, model, *args, **kwargs)


class _NameScopes(UserList[str], threading.local):
    def pop(self, *_: Any) -> Any:
        del self.data[-1:]  # the scope may have opened before this was installed


class _TrackingSwitch(threading.local):
    value = False  # Keras sets this on the importing thread alone


@patch("keras", "name scopes, attribute tracking", essential=True)
def localize_state() -> None:
    """They belong to a thread."""
    keras = sys.modules["keras"]
    replace(keras.backend.theano_backend, "NAME_SCOPE_STACK", _NameScopes())
    replace(keras.engine.base_layer, "_DISABLE_TRACKING", _TrackingSwitch(), is_new=True)
