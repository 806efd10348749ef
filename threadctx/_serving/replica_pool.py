"""The pool for any callable."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

from threadctx._core.calls import call_bound
from threadctx._core.errors import ThreadCtxError
from threadctx._core.scope import Binding, current_binding
from threadctx._locks import ForkSafeLock
from threadctx._scopes import loading_turns, stream_scope
from threadctx._scopes.model_copy import Copy
from threadctx._scopes.targets import parse_many
from threadctx._serving.back_end import BackEnd
from threadctx._serving.pool import Pool, whole_number
from threadctx._serving.spreading import spread

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    _Result = TypeVar("_Result", default=Any)  # so that a bare `ReplicaPool` is a valid annotation
else:
    from typing import TypeVar

    _Result = TypeVar("_Result")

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
        self._callables = _Callables(loader, max_batch_size is not None)
        super().__init__(self._callables, max_batch_size, max_waiting)
        self._reloading = ForkSafeLock()
        spread(self._dispatcher, self._callables, gpus, size or len(gpus or [0]), self._reloading)

    def reload(self) -> None:
        """Load every replica again, and then swap them all in: `pool.reload()`.

        The old ones serve meanwhile, and go on serving if a load fails.
        """
        with self._reloading:
            slots, unused = list(self._dispatcher.slots), list[Copy]()
            try:
                for slot in slots:
                    if (old := slot.replica) is not None:
                        unused.append(self._callables.load(old.load_again))
                self._dispatcher.swap(unused)
                for slot in slots:
                    self._dispatcher.with_slot(slot, bool)  # until its old replica's last call ends
            finally:
                # Once it is closed, a call may still be using one. They go when that drops them.
                if not self._dispatcher.is_closed:
                    self._callables.free(unused)


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key: Hashable | None
    rows: int = 1


class _Callables(BackEnd):
    def __init__(self, loader: Callable[[], Any], is_batched: bool) -> None:
        self._loader, self._is_batched = loader, is_batched

    def make(self, gpu: Binding | None) -> Copy:
        def load(loader: Callable[[], Any]) -> Copy:
            is_cpu = gpu is not None and gpu.device is None
            return Copy.load(loader, None if is_cpu else current_binding(), skipping=Pool)

        return self.load(load if gpu is None else gpu(load))

    def load(self, how: Callable[[Callable[[], Any]], Copy]) -> Copy:
        waiting = loading_turns.in_this_process()
        with waiting.take(waiting.loading):
            copy = how(self._loader)
        if not callable(model := copy.models[0]):
            raise TypeError(
                f"The loader returned {model!r:.80}, which cannot be called. Return the model, or "
                "the method to serve."
            )
        return copy

    def device_of(self, replica: Copy) -> int | None:
        return replica.binding and replica.binding.device

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
        if not self._is_batched:
            return _Call(args, kwargs, None)
        if len(args) != 1:
            raise TypeError(
                f"With max_batch_size, a call takes one item, not {len(args)}. Put its parts in a "
                "tuple, and give options by keyword."
            )
        if not kwargs:
            return _Call(args, kwargs, ())
        is_plain = all(type(value) in _PLAIN for value in kwargs.values())
        return _Call(args, kwargs, repr(sorted(kwargs.items())) if is_plain else None)

    def run(self, replica: Copy | None, calls: Sequence[_Call]) -> list[Any]:
        assert replica is not None
        if stream_scope.running.scope:  # each caller's private stream would race with the last's
            with stream_scope.default_stream():
                return self._run_bound(replica, calls)
        return self._run_bound(replica, calls)

    def _run_bound(self, replica: Copy, calls: Sequence[_Call]) -> list[Any]:
        if replica.binding is None:
            return self._call(replica.models[0], calls)
        return call_bound(replica.binding, self._call, (replica.models[0], calls), {})

    def _call(self, model: Callable[..., Any], calls: Sequence[_Call]) -> list[Any]:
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

    def free(self, replicas: list[Copy]) -> None:
        last_on_each = {copy.place: copy for copy in replicas}
        for copy in replicas:
            copy.free()
        for copy in last_on_each.values():
            copy.free(cache_too=copy.binding is not None)
        replicas.clear()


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
