"""Loading a model once for each process and GPU, on its first use."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import CoroutineType
from typing import Any, Protocol, TypeVar, cast

from threadctx._loading import loading_turns
from threadctx._loading.loading_turns import Attempt, Turn, Waiting
from threadctx._loading.model_copy import Copy, Place, place_of
from threadctx._scope.calls import call_bound
from threadctx._scope.scope import Binding, current_binding
from threadctx._scope.targets import parse_many

_Model = TypeVar("_Model")
_Loaded = TypeVar("_Loaded", covariant=True)
_Name = tuple[object, int]  # the process that decorated a loader, and the loader's number there
_NEEDS_PLAIN_FUNCTION = (
    "load_once decorates a plain function that returns the model, not {!r}. From async code, call "
    "the decorated function through asyncio.to_thread."
)

_salt, _numbers = os.urandom(16), itertools.count()
_known: weakref.WeakValueDictionary[_Name, _Cache] = weakref.WeakValueDictionary()
_received: dict[_Name, _Cache] = {}  # these outlive the tasks that brought them


class Loader(Protocol[_Loaded]):
    def __call__(self) -> _Loaded: ...

    def preload(self, devices: object = "all") -> None:
        """Load now on each of `devices` that has no copy yet: `model.preload()`."""

    def reload(self) -> None:
        """Load every copy again, and then swap them all in: `model.reload()`."""

    def unload(self) -> None:
        """Drop this process's copies, and free their memory: `model.unload()`."""


def load_once(loader: Callable[[], _Model], *, parallel: bool = False) -> Loader[_Model]:
    """Decorates a loader so that it runs once in each process, for each GPU that it is called on.

    Loaders take turns across the process, unless `parallel`. Callers that wait for a load share
    its model or its error; after an error the next call tries again. A model that the loader has
    left on another GPU is refused. The result also has `.preload()`, `.reload()` and `.unload()`.

    A copy belongs to the context that `capture()` names when the call starts, and is loaded again
    if that context is reset. The load runs on the default stream, and callers get the copy once its
    GPU work has finished. The caller keeps its GPU, whichever one the loader selects. A model on
    the CPU or on several GPUs is accepted, and so is any model if the caller has chosen no GPU.

    A loader may call another, on its own thread or on one whose Thread or Future it waits for. If
    it waits for that thread in any other way, it needs `parallel`. A loader that is sent to the
    workers of joblib or Dask loads once in each.

    For example:

        @load_once
        def model():
            return Net().to("cuda")
    """
    if not callable(loader):
        raise TypeError(_NEEDS_PLAIN_FUNCTION.format(loader))
    cache = _Cache(((_salt, os.getpid()), next(_numbers)), loader, parallel)
    _known[cache.name] = cache

    @functools.wraps(loader)
    def load() -> _Model:
        return cache.get()  # type: ignore[no-any-return]

    vars(load).update(preload=cache.preload, reload=cache.reload, unload=cache.unload)
    return cast("Loader[_Model]", load)


class _Cache:
    def __init__(self, name: _Name, loader: Callable[[], Any], parallel: bool) -> None:
        self.name, self.loader, self._parallel = name, loader, parallel
        self._copies: dict[Place, Copy] = {}
        self._attempts: dict[tuple[Waiting, Place], Attempt] = {}
        self._replacing: dict[Waiting, Turn] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker gets the loader without its models, and learns which others still exist."""
        origin = self.name[0]
        is_origin = origin == (_salt, os.getpid())
        living = {number for home, number in _known.copy() if home == origin} if is_origin else None
        return _receive, (self.name, self.loader, self._parallel, living)

    def get(self) -> Any:
        binding = current_binding()
        place = place_of(binding)
        while True:
            copy = self._copies.get(place)
            if copy is not None and copy.is_alive():
                for model in copy.models:
                    if type(model) is CoroutineType:  # which can be awaited only once
                        raise TypeError(_NEEDS_PLAIN_FUNCTION.format(self.loader))
                    return model
            else:
                for model in self._load_or_wait(place, binding):
                    return model

    def _load_or_wait(self, place: Place, binding: Binding | None) -> list[Any]:
        """The model in a list, if this thread loaded it."""
        waiting = loading_turns.in_this_process()
        key, turn = (waiting, place), Turn() if self._parallel else waiting.loading
        with waiting.changed:
            if place in self._copies and self._copies[place].is_alive():
                return []
            if not self._attempts.setdefault(key, Attempt(self.loader)).join(waiting, turn):
                return []
        try:
            # Drop dead models first: a destructor might free a new allocation at the same address.
            self._drop([copy for copy in self._own_copies() if not copy.is_alive()])
            copy = self._copies[place] = Copy.load(self.loader, binding, skipping=_Cache)
            self._copies.setdefault(copy.place, copy)  # loading may have given the thread a context
            return copy.models.copy()
        except Exception as error:  # an interrupt is this thread's alone, so waiters try again
            self._attempts[key].failure = error, error.__traceback__
            raise
        finally:
            with waiting.changed:
                self._attempts.pop(key).is_over = True
                waiting.release(turn)

    def _own_copies(self) -> list[Copy]:
        places = self._copies.copy().items()
        return list(dict.fromkeys(copy for place, copy in places if place[0] == os.getpid()))

    def _drop(self, copies: list[Copy], *, cache_too: bool = False) -> None:
        with loading_turns.in_this_process().changed:
            places = [place for place, copy in self._copies.copy().items() if copy in copies]
            dropped = dict.fromkeys(self._copies.pop(place) for place in places)
        for copy in dropped:
            copy.free(cache_too=cache_too)

    @contextmanager
    def _replacing_all(self) -> Iterator[Waiting]:
        """Waits for the first loads that are under way, which may have read the old weights."""
        waiting = loading_turns.in_this_process()
        with waiting.take(self._replacing.setdefault(waiting, Turn())):
            with waiting.changed:
                for (home, _), attempt in self._attempts.copy().items():
                    if home is waiting:
                        attempt.outlast(waiting)
            yield waiting

    def preload(self, devices: object = "all") -> None:
        """Load now on each of `devices`, a list or "all", that has no copy yet."""
        gpus = parse_many(devices)
        if self._parallel and len(gpus) > 1:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(len(gpus)) as threads:
                list(threads.map(lambda gpu: call_bound(gpu, self.get, (), {}), gpus))
        else:
            for gpu in gpus:
                call_bound(gpu, self.get, (), {})

    def reload(self) -> None:
        """Load again on each GPU that has a copy in this process, and then swap them all in.

        Callers get the old copies meanwhile, and go on getting them if any load fails.
        """
        with self._replacing_all() as waiting:
            fresh: dict[Copy, Copy] = {}
            try:
                for copy in filter(Copy.is_alive, self._own_copies()):
                    with nullcontext() if self._parallel else waiting.take(waiting.loading):
                        fresh[copy] = copy.load_again(self.loader)
                with waiting.changed:
                    places = self._copies.copy().items()
                    self._copies.update({at: fresh[old] for at, old in places if old in fresh})
            finally:
                serving = self._own_copies()
                for copy in (*fresh, *fresh.values()):
                    if copy not in serving:
                        copy.free()

    def unload(self) -> None:
        """Drop this process's copies, and free their memory. The next call loads again.

        A caller that still holds a model can go on using it.
        """
        with self._replacing_all():
            self._drop(self._own_copies(), cache_too=True)


def _receive(
    name: _Name, loader: Callable[[], Any], parallel: bool, living: set[int] | None
) -> _Cache:
    """Each task brings the loader anew, and finds the models that earlier ones loaded."""
    # A notebook's cell that is run again makes a new loader. Drop the old one's models.
    for home, number in _received.copy():
        if living and home == name[0] and number < max(living) and number not in living:
            _received.pop((home, number), None)
    cache = _known.get(name) or _received.setdefault(name, _Cache(name, loader, parallel))
    if name in _received:
        cache.loader = loader  # its globals may have changed
    return cache


load_once.__module__ = "threadctx"
