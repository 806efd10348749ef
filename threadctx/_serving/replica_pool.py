"""The pool for any callable."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from threadctx._driver.streams import DEFAULT_STREAM
from threadctx._errors import POOL_IS_CLOSED, ThreadCtxError
from threadctx._loading import loading_turns
from threadctx._loading.model_copy import Copy
from threadctx._locks import ForkSafeLock
from threadctx._scope import registry
from threadctx._scope.calls import call_bound
from threadctx._scope.scope import Binding, current_binding
from threadctx._scope.targets import parse_many
from threadctx._serving.backend import Backend
from threadctx._serving.items import PLAIN, call_or_restore, key_for, owned
from threadctx._serving.pool import Pool, whole_number
from threadctx._serving.requests import Call
from threadctx._serving.spreading import spread
from threadctx._serving.streams import LAZY, Streams, this_reader

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    _Result = TypeVar("_Result", default=Any)  # so that a bare `ReplicaPool` is a valid annotation
else:
    from typing import TypeVar

    _Result = TypeVar("_Result")

_RELOAD_PATIENCE = 5.0  # seconds


class ReplicaPool(Pool[_Result]):
    """Serves any callable from several GPUs, to any number of threads and tasks.

        encode = ReplicaPool(lambda: Encoder().to("cuda").encode, devices="all", max_batch_size=64)
        vector = encode("one sentence")

    `loader()` runs now, once for each replica, on its GPU, and returns the callable. A replica
    serves one call at a time, on a thread of its own. If it returns a generator, it is that
    caller's until the stream ends. `size` is the number of replicas, by default one for each GPU.

    With `max_batch_size`, a caller gives one item, and the replica gets a list of items and returns
    a result for each. Calls are joined if their keyword arguments are equal numbers or text. A call
    raises PoolFullError if `max_waiting` others are waiting already, or once it has waited for
    `queue_timeout` seconds.

    Loaders run one at a time and must use the GPU that they are given, as those of `load_once` do.
    """

    @overload
    def __init__(
        self,
        loader: Callable[[], Callable[..., _Result]],
        size: int | None = None,
        *,
        devices: object = None,
        max_batch_size: None = None,
        max_waiting: int | None = None,
        queue_timeout: float | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        loader: Callable[[], Callable[..., Iterable[_Result]]],
        size: int | None = None,
        *,
        devices: object = None,
        max_batch_size: int,
        max_waiting: int | None = None,
        queue_timeout: float | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: ReplicaPool[Any],
        loader: Callable[[], Callable[..., Any]],
        size: int | None = None,
        *,
        devices: object = None,
        max_batch_size: int | None = None,
        max_waiting: int | None = None,
        queue_timeout: float | None = None,
    ) -> None: ...

    def __init__(
        self,
        loader: Callable[[], Callable[..., Any]],
        size: int | None = None,
        *,
        devices: object = None,
        max_batch_size: int | None = None,
        max_waiting: int | None = None,
        queue_timeout: float | None = None,
    ) -> None:
        if not callable(loader):
            raise TypeError(
                f"ReplicaPool takes a function that loads the model, not {loader!r:.80}."
            )
        size, gpus = whole_number("size", size, 1), None if devices is None else parse_many(devices)
        self._callables = _CallableBackend(loader, max_batch_size)
        super().__init__(self._callables, max_batch_size, max_waiting, queue_timeout)
        self._callables.streams.scheduler = self._scheduler
        self._reloading = ForkSafeLock()
        spread(self._scheduler, self._callables, gpus, size or len(gpus or [0]), self._reloading)

    def reload(self) -> None:
        """Load every replica again, and then swap them all in: `pool.reload()`.

        The old ones serve meanwhile, and go on serving if a load fails. One that is still in a call
        5 seconds later is freed when that call ends.
        """
        with self._reloading:
            if self._scheduler.is_closed:
                raise ThreadCtxError(POOL_IS_CLOSED)
            self._callables.reload()


class _Arguments(Call):
    __slots__ = ("args", "has_stream", "kwargs", "reader")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable | None) -> None:
        self.args, self.kwargs, self.key, self.reader = args, kwargs, key, this_reader()
        self.skip_reason = "one of its options is not a number or text" if key is None else None
        self.has_stream = False
        for stream in registry.current_streams():  # the replica works on the default stream
            stream.join_default()
            self.has_stream = True

    def with_item(self, item: Any) -> _Arguments:
        call = _Arguments.__new__(_Arguments)
        call.args, call.kwargs, call.key = (item,), self.kwargs, self.key
        call.reader, call.has_stream = self.reader, self.has_stream
        return call


class _CallableBackend(Backend):
    """A replica is a position in `_copies`, so that one assignment swaps them all."""

    has_own_threads = takes_items = True

    def __init__(self, loader: Callable[[], Any], max_batch_size: int | None) -> None:
        self._loader, self._max_batch_size, self.streams = loader, max_batch_size, Streams()
        self._copies: list[Copy] = []
        self._running: set[Copy] = set()

    def make(self, gpu: Binding | None) -> int:
        def load(loader: Callable[[], Any]) -> Copy:
            is_cpu = gpu is not None and gpu.device is None
            return Copy.load(loader, None if is_cpu else current_binding(), skipping=Pool)

        self._copies.append(self._load(load if gpu is None else gpu(load)))
        return len(self._copies) - 1

    def reload(self) -> None:
        unused: list[Copy] = []
        try:
            for copy in self._copies:
                unused.append(self._load(copy.load_again))
            if self._copies:  # or the pool has been closed meanwhile
                self._copies, unused = unused, self._copies
            deadline = time.monotonic() + _RELOAD_PATIENCE
            while self._running.intersection(unused) and time.monotonic() < deadline:
                time.sleep(0.002)
        finally:
            _free(unused)

    def _load(self, how: Callable[[Callable[[], Any]], Copy]) -> Copy:
        waiting = loading_turns.in_this_process()
        with waiting.take(waiting.loading):
            copy = how(self._loader)
        if not callable(model := copy.models[0]):
            raise TypeError(
                f"The loader returned {model!r:.80}, which cannot be called. Return the model, or "
                "the method to serve."
            )
        return copy

    def device_of(self, replica: int) -> int | None:
        binding = self._copies[replica].binding
        return binding and binding.device

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
        if self._max_batch_size is None:
            return _Arguments(args, kwargs, None)
        if len(args) != 1:
            raise TypeError(
                f"With max_batch_size, a call takes one item, not {len(args)}. Put its parts in a "
                "tuple, and give options by keyword."
            )
        return _Arguments(args, kwargs, key_for(kwargs))

    def run(self, replica: int, calls: Sequence[_Arguments]) -> list[Any]:
        copy = self._copies[replica]
        try:
            self._running.add(copy)
            if copy is not self._copies[replica]:  # a reload came between, and did not see this
                return self.run(replica, calls)
            if copy.binding is None:
                return self._call(replica, copy, calls)
            return call_bound(copy.binding, self._call, (replica, copy, calls), {})
        finally:
            self._running.discard(copy)

    def _call(self, replica: int, copy: Copy, calls: Sequence[_Arguments]) -> list[Any]:
        model = copy.models[0]  # held inside the scope, in case this call is the last to have it
        if self._max_batch_size is None:
            results = [model(*calls[0].args, **calls[0].kwargs)]
        else:
            rows_of = partial(_rows_of, model, calls[0].kwargs)
            results = call_or_restore(rows_of, [call.args[0] for call in calls])
        results = [
            result
            if type(result) in PLAIN
            else self.streams.open(replica, copy.binding, result, call.reader)
            if type(result) in LAZY
            else owned(result)
            for call, result in zip(calls, results)
        ]
        if copy.binding and copy.binding.device is not None and any(c.has_stream for c in calls):
            DEFAULT_STREAM.synchronize()
        return results

    def warm_up(self, replica: int, call: _Arguments) -> None:
        self.run(replica, [call])
        if call.key is not None and self._max_batch_size not in (None, 1):
            self.run(replica, [call] * (self._max_batch_size or 1))

    def free(self, replicas: list[int]) -> None:
        copies, self._copies = self._copies, []
        _free(copies)


def _free(copies: list[Copy]) -> None:
    """One GPU at a time, since a collection runs the destructors of all that has been dropped."""
    for place, last in {copy.place: copy for copy in copies}.items():
        for copy in copies:
            if copy.place == place:
                copy.free(cache_too=copy is last and copy.binding is not None)


def _rows_of(model: Callable[..., Any], kwargs: dict[str, Any], items: list[Any]) -> list[Any]:
    count, results = len(items), model(items, **kwargs)
    if type(results) in LAZY:
        Streams.refuse_coroutine(results)
    has_order = hasattr(results, "__iter__") and not isinstance(results, (str, bytes, Mapping, Set))
    if not has_order or len(rows := list(results)) != count:
        raise ThreadCtxError(
            f"The replica was given a list of {count}, and returned {results!r:.80}. With "
            "max_batch_size, it must return one result for each item, in their order."
        )
    return rows


ReplicaPool.__module__ = "threadctx"
