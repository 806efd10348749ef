"""The pool for any callable."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from threadctx._errors import POOL_IS_CLOSED, ThreadCtxError
from threadctx._loading import loading_turns
from threadctx._loading.model_copy import Copy
from threadctx._locks import ForkSafeLock
from threadctx._scope import stream_scope
from threadctx._scope.calls import call_bound
from threadctx._scope.scope import Binding, current_binding
from threadctx._scope.targets import parse_many
from threadctx._serving.backend import Backend
from threadctx._serving.pool import Pool, whole_number
from threadctx._serving.spreading import spread

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    _Result = TypeVar("_Result", default=Any)  # so that a bare `ReplicaPool` is a valid annotation
else:
    from typing import TypeVar

    _Result = TypeVar("_Result")

_RELOAD_PATIENCE = 5.0  # seconds
_PLAIN = frozenset((type(None), bool, int, float, str, bytes))


class ReplicaPool(Pool[_Result]):
    """Serves any callable from several GPUs, to any number of threads and tasks.

        encode = ReplicaPool(lambda: Encoder().to("cuda").encode, devices="all", max_batch_size=64)
        vector = encode("one sentence")

    `loader()` runs now, once for each replica, on its GPU, and returns the callable. A replica
    serves one call at a time. `size` is the number of replicas, by default one for each GPU.

    With `max_batch_size`, a caller gives one item, and the replica gets a list of items and returns
    a result for each. Calls are joined if their keyword arguments are equal numbers or text. A call
    raises PoolFullError if `max_waiting` others are waiting already.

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
    ) -> None: ...

    def __init__(
        self,
        loader: Callable[[], Callable[..., Any]],
        size: int | None = None,
        *,
        devices: object = None,
        max_batch_size: int | None = None,
        max_waiting: int | None = None,
    ) -> None:
        if not callable(loader):
            raise TypeError(
                f"ReplicaPool takes a function that loads the model, not {loader!r:.80}."
            )
        size, gpus = whole_number("size", size, 1), None if devices is None else parse_many(devices)
        self._callables = _CallableBackend(loader, max_batch_size is not None)
        super().__init__(self._callables, max_batch_size, max_waiting)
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


class _Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: Hashable | None
    rows: int = 1
    uses_replica: bool = True


class _CallableBackend(Backend):
    """A replica is a position in `_copies`, so that one assignment swaps them all."""

    def __init__(self, loader: Callable[[], Any], is_batched: bool) -> None:
        self._loader, self._is_batched = loader, is_batched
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
        if not self._is_batched:
            return _Arguments(args, kwargs, None)
        if len(args) != 1:
            raise TypeError(
                f"With max_batch_size, a call takes one item, not {len(args)}. Put its parts in a "
                "tuple, and give options by keyword."
            )
        if not kwargs:
            return _Arguments(args, kwargs, ())
        is_plain = all(type(value) in _PLAIN for value in kwargs.values())
        return _Arguments(args, kwargs, repr(sorted(kwargs.items())) if is_plain else None)

    def run(self, replica: int, calls: Sequence[_Arguments]) -> list[Any]:
        if stream_scope.running.scope:  # each caller's private stream would race with the last's
            with stream_scope.default_stream():
                return self._run_bound(replica, calls)
        return self._run_bound(replica, calls)

    def _run_bound(self, replica: int, calls: Sequence[_Arguments]) -> list[Any]:
        copy = self._copies[replica]
        try:
            self._running.add(copy)
            if copy is not self._copies[replica]:  # a reload came between, and did not see this
                return self._run_bound(replica, calls)
            if copy.binding is None:
                return self._call(copy, calls)
            return call_bound(copy.binding, self._call, (copy, calls), {})
        finally:
            self._running.discard(copy)

    def _call(self, copy: Copy, calls: Sequence[_Arguments]) -> list[Any]:
        model = copy.models[0]  # held inside the scope, in case this call is the last to have it
        if not self._is_batched:
            return [_own(model(*calls[0].args, **calls[0].kwargs))]
        results = model([call.args[0] for call in calls], **calls[0].kwargs)
        is_rows = hasattr(results, "__iter__") and not isinstance(results, (str, bytes, dict))
        if not is_rows or len(rows := list(results)) != len(calls):
            raise ThreadCtxError(
                f"The replica was given a list of {len(calls)}, and returned {results!r:.80}. With "
                "max_batch_size, it must return one result for each item."
            )
        return list(map(_own, rows))

    def free(self, replicas: list[int]) -> None:
        copies, self._copies = self._copies, []
        _free(copies)


def _free(copies: list[Copy]) -> None:
    for copy in copies:
        copy.free()
    for copy in {copy.place: copy for copy in copies}.values():
        copy.free(cache_too=copy.binding is not None)


def _own(result: Any) -> Any:
    """An array may be a view of the whole batch, or of a buffer that the replica uses again."""
    kind = type(result)
    if kind is dict:
        return {name: _own(value) for name, value in result.items()}
    if kind is tuple or (kind is list and result and type(result[0]) not in _PLAIN):
        return kind(map(_own, result))
    if hasattr(result, "dtype") and (copy := getattr(kind, "clone", getattr(kind, "copy", None))):
        return copy(result)
    return result


ReplicaPool.__module__ = "threadctx"
