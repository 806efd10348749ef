"""A compiled function, or a set of them, that many threads can call."""

from __future__ import annotations

import copy
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, TypeVar

from threadctx._libraries.theano.functions import access_for
from threadctx._libraries.theano.graphs import cells_of, cuda_contexts_of
from threadctx._libraries.theano.pool.backend import TheanoBackend
from threadctx._libraries.theano.pool.copies import Options
from threadctx._libraries.theano.pool.jobs import Job, whole_job
from threadctx._libraries.theano.pool.replica import Replica, Session
from threadctx._libraries.theano.pool.replica_contexts import wait_for_default_streams
from threadctx._libraries.theano.pool.results import unaliased
from threadctx._patching.patches import require_supported
from threadctx._scope import registry
from threadctx._serving.locks import AccessSet, call_with_access
from threadctx._serving.pool import Pool
from threadctx._serving.spreading import spread
from threadctx._serving.updating import Updating

_Lent = TypeVar("_Lent")


class TheanoPool(Pool[Any]):
    """What FunctionPool and Keras's ModelPool share. It serves a list of functions."""

    def __init__(self, given: list[Any], options: Options) -> None:
        require_supported("theano")
        originals = [part for each in given for part in _parts_of(each).values()]
        function_class = getattr(sys.modules.get("theano.compile"), "Function", ())
        if not originals or not all(isinstance(each, function_class) for each in originals):
            raise TypeError(
                "FunctionPool takes what theano.function or keras.backend.function returns, or a "
                "list of those. For a Keras model, use ModelPool."
            )
        registry.prepare()
        variables = [cell for each in map(cells_of, originals) for cell in each.read + each.changed]
        whole_pool = [None]  # as if a variable, so that updates exclude calls that read no other
        self._reading = AccessSet([*variables, whole_pool], for_pool=True)
        self._updating = AccessSet((), variables, [whole_pool], for_pool=True, overwrites=True)
        self._contexts = cuda_contexts_of(v for each in originals for v in each.maker.fgraph.inputs)
        self._theano = backend = TheanoBackend(originals, self._reading, options)
        super().__init__(backend, backend.max_rows, options.max_waiting, options.queue_timeout)
        spread(self._scheduler, backend, backend.gpus, backend.size)
        numbers = iter(range(len(originals)))
        self._functions = [Served(each, numbers, backend, whole_pool) for each in given]
        self._session_slots: list[object] = []
        # A signal handler that raises can leave a Python lock held, but not this one.
        self._choosing_slot = AccessSet(exclusive=True)

    def updating(self) -> Updating:
        """No pool is using the variables inside this block, so several can change as one."""
        return Updating(self._updating, partial(wait_for_default_streams, self._contexts))

    def stats(self) -> dict[str, Any]:
        stats, real_calls = super().stats(), sum(self._theano.real_calls.values())
        return stats | {name: stats[name] + real_calls for name in ("calls", "batches")}

    def _choose_slot(self) -> object:
        """The copy with the fewest sessions. Ties go to the last, since calls prefer the first."""
        slot = min(reversed(self._scheduler.slots), key=self._session_slots.count)
        self._session_slots.append(slot)
        return slot

    @contextmanager
    def _session(self, lend: Callable[[Session], _Lent]) -> Iterator[_Lent]:
        slot = call_with_access(self._choosing_slot, self._choose_slot)
        session = Session(self._scheduler, slot)
        try:
            session.use_copy(Replica.begin_session)
            yield lend(session)
        finally:
            session.has_ended = True
            self._session_slots.remove(slot)


class Served:
    """One of the functions that a pool was given. It has no reference to the pool, whose memory a
    cycle would keep.
    """

    def __init__(
        self, given: Any, numbers: Iterator[int], backend: TheanoBackend, whole_pool: object
    ) -> None:
        parts = _parts_of(given)
        self._given, self._backend, self._names = given, backend, list(parts)
        self._numbers = [next(numbers) for _ in parts]
        self.access, self._real, self._is_plain = backend.reading, None, "" in parts
        if any(cells_of(part).changed for part in parts.values()):
            self.access = access_for(*parts.values(), scratch=(whole_pool,), for_pool=True)
            self._real = self._assemble(list(map(unaliased, parts.values())))

    def job(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Job:
        if self._real is not None:
            run = partial(call_with_access, self.access, self._call_real, self._real, args, kwargs)
            return whole_job(lambda _: run(), uses_replica=False)
        if self._is_plain and not kwargs:
            return self._backend.job(self._numbers[0], args)
        if not kwargs and len(self._numbers) == len(args) == 1 and type(args[0]) in (list, tuple):
            return self._backend.job(self._numbers[0], args[0])  # as Keras's function takes them
        return whole_job(lambda replica: self._on_replica(replica)(*args, **kwargs))

    def _call_real(self, real: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self._backend.real_calls["it changes the real variables"] += 1
        return real(*args, **kwargs)

    def _on_replica(self, replica: Replica) -> Callable[..., Any]:
        return self._assemble([replica.function(number) for number in self._numbers])

    def in_session(self, session: Session) -> Callable[..., Any]:
        return self._assemble([partial(session.call, number) for number in self._numbers])

    def _assemble(self, parts: list[Callable[..., Any]]) -> Callable[..., Any]:
        """Returns something that is called as the given function is, with `parts` inside."""
        if self._is_plain:
            return parts[0]
        duplicate: Callable[..., Any] = copy.copy(self._given)
        vars(duplicate).update(zip(self._names, parts))
        return duplicate


class FunctionPool(TheanoPool):
    """`size` private copies of a Theano function, or of a list of them, over the same weights.

        pool = FunctionPool(theano.function([x], y), replay=True, max_batch_size=64)

    Call it from any thread as you would the function; for a list, call `pool[i]`. A function
    that updates variables runs alone, on the real ones, unless it is called in a `session()`.
    What `keras.backend.function` returns will do too.

    `devices`, a list or "all", spreads the copies over GPUs, with one set of weights on each.
    With `private_streams`, each copy has a GPU stream of its own. `replay` implies that, and
    records repeated calls as CUDA graphs, which then run without Theano or the GIL.

    By default each GPU has one copy, or 8 if they have streams of their own.

    With `max_batch_size`, calls that have to wait are joined along the first axis, up to that many
    rows. A call raises PoolFullError if `max_waiting` others are waiting already, or once it has
    waited for `queue_timeout` seconds. `max_memory` bounds the recordings on each GPU.
    """

    def __init__(
        self,
        function: Any,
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
        self._is_list = isinstance(function, (list, tuple))
        given = list(function) if self._is_list else [function]
        limits = max_batch_size, max_waiting, queue_timeout, max_memory
        super().__init__(given, Options(size, devices, private_streams, replay, *limits))
        self._prepare = _refuse_call if self._is_list else self._functions[0].job

    def __getitem__(self, index: int) -> Callable[..., Any]:
        job_for = self._functions[operator.index(index)].job
        return lambda *args, **kwargs: self._scheduler.call(job_for(args, kwargs))

    def session(self) -> AbstractContextManager[Any]:
        """Lends the functions, in the form that the pool was given them, with private state.

        The variables that they update start from the real ones' values, and are then discarded.
        """
        return self._session(self._lend)

    def _lend(self, session: Session) -> Any:
        functions = [function.in_session(session) for function in self._functions]
        return functions if self._is_list else functions[0]


def _refuse_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Job:
    raise TypeError(
        "This pool holds a list of functions. Call one as pool[i](...), or take a matching set "
        "from pool.session()."
    )


def _parts_of(given: Any) -> dict[str, Any]:
    """The Theano functions in what the pool was given, by the attribute that Keras has each in."""
    keras_class = getattr(sys.modules.get("keras.backend.theano_backend"), "Function", ())
    if not isinstance(given, keras_class):
        return {"": given}
    names = ["function", "_metrics_function"] if getattr(given, "_metrics", None) else ["function"]
    return {name: getattr(given, name) for name in names}
