"""A claim and a scope together, for one block or one call."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Collection
from concurrent import futures
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from threadctx._driver.devices import Device
from threadctx._errors import DriverError, ScopeError
from threadctx._follow.tasks import running_loop
from threadctx._gpus import children
from threadctx._gpus.claiming import Claim
from threadctx._gpus.ledger import RANGE
from threadctx._gpus.probing import gives_context_here
from threadctx._gpus.waiting import Terms, Waiter, ticket_now
from threadctx._locks import ForkSafeLock
from threadctx._scope import registry
from threadctx._scope.scope import Binding, gpu_context
from threadctx._scope.targets import means_all, parse_many

_Function = TypeVar("_Function", bound=Callable[..., Any])

_WOULD_BLOCK = (
    "No GPU is free, and waiting here would stop the event loop and the tasks that hold them. "
    "Write `async with borrow_gpu():`, or decorate the coroutine."
)

_lock = ForkSafeLock()
_loans: set[_Loan] = set()
_line: list[_Borrower] = []  # in the order that they came


class _Blocks(tuple[tuple["_Loan", Binding], ...]):
    """A task's open blocks. Code that copies or pickles a Context's values gets no loan."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


_blocks = ContextVar("borrowed", default=_Blocks())  # noqa: B039


def borrow_gpu(
    devices: object = "all",
    *,
    per_gpu: int | None = 1,
    min_free_memory: int | float | str = 0,
    timeout: float | None = None,
) -> Borrowing:
    """Wait for a GPU with room, run on it, and give it back: `with`, `async with` or a decorator.

        @borrow_gpu()
        def objective(trial):
            return train(Net().to("cuda"))

    It counts with the claims of other processes, and the options are those of `claim_gpu`.
    Borrowers with the same options are served in the order that they came. A borrow inside another
    keeps that GPU, also in child tasks. It hides no GPU, and CUDA starts when it is entered. The
    last borrower to leave a GPU frees what the libraries have cached on it.

    In a coroutine, a plain `with` that would have to wait raises ScopeError.
    """
    if inspect.isfunction(devices):
        raise TypeError("Write @borrow_gpu(), with the parentheses.")
    named = "all" if means_all(devices) else parse_many(devices)
    return Borrowing(named, Terms(per_gpu, min_free_memory, timeout))


class _Loan:
    """A claim, which nested blocks share."""

    def __init__(self, claim: Claim) -> None:
        self.claim, self.users, self.thread = claim, 1, threading.get_ident()
        _loans.add(self)

    def release(self) -> None:
        with _lock:
            self.users -= 1
            if self.users:
                return
            _loans.discard(self)
            is_last = all(other.claim.gpu != self.claim.gpu for other in _loans.copy())
        try:
            if is_last and self.claim.is_open and self.claim.gpu != children.CPU:
                _free_caches(self.claim.gpu)
        finally:
            self.claim.close()
            _wake_first(self.claim.gpus)


def _free_caches(gpu: Device) -> None:
    # A GPU that has failed must not hide the block's own error.
    with suppress(RuntimeError, DriverError), gpu_context(gpu.index):
        for library in registry.active():
            library.free_cache()


class Borrowing:
    """What `borrow_gpu` returns. Threads and tasks may share it."""

    def __init__(self, devices: object, terms: Terms) -> None:
        self._devices, self._terms = devices, terms

    def __enter__(self) -> Binding:
        if (loan := self._outer_loan()) is None:
            is_in_coroutine = bool(sys._getframe(1).f_code.co_flags & inspect.CO_COROUTINE)
            loan = _Loan(self._wait(is_in_coroutine))
        return self._open(loan)

    def __exit__(self, *error: Any) -> None:
        *outer, (loan, binding) = _blocks.get()
        _blocks.set(_Blocks(outer))
        try:
            binding.__exit__(*error)
        finally:
            loan.release()

    async def __aenter__(self) -> Binding:
        return self._open(self._outer_loan() or _Loan(await self._await()))

    async def __aexit__(self, *error: Any) -> None:
        self.__exit__(*error)

    def __call__(self, function: _Function) -> _Function:
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                "A generator would keep its GPU for as long as nobody finishes it. Put "
                "`with borrow_gpu():` around the loop that reads it."
            )

        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            async with self:
                return await function(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast("_Function", functools.wraps(function)(wrapper))

    def __reduce__(self) -> tuple[Any, ...]:
        terms = self._terms
        options: Any = {"per_gpu": terms.per_gpu, "min_free_memory": terms.memory}
        return functools.partial(borrow_gpu, timeout=terms.timeout, **options), (self._devices,)

    def _open(self, loan: _Loan) -> Binding:
        gpu = loan.claim.gpu
        try:
            binding = gpu_context("cpu" if gpu == children.CPU else gpu.index).__enter__()
        except BaseException:
            loan.release()
            raise
        _blocks.set(_Blocks([*_blocks.get(), (loan, binding)]))
        return binding

    def _outer_loan(self) -> _Loan | None:
        for loan, _ in reversed(_blocks.get()):
            if loan.claim.is_open and loan.claim.gpu in children.gpus_of(self._devices):
                with _lock:
                    if loan.users:
                        loan.users += 1
                        return loan
        return None

    def _wait(self, is_in_coroutine: bool) -> Claim:
        with closing(_Borrower(self._devices, self._terms)) as borrower:
            while (pause := borrower.step()) is not None:
                if is_in_coroutine or (running_loop() and _is_held_on_this_thread()):
                    raise ScopeError(_WOULD_BLOCK)
                futures.wait([borrower.woken], pause)
            return borrower.claims.pop()

    async def _await(self) -> Claim:
        if (loop := running_loop()) is None:
            raise ScopeError("`async with borrow_gpu()` needs asyncio or trio. Use a plain `with`.")
        in_thread = loop.to_thread.run_sync if loop.__name__ == "trio" else loop.to_thread
        with closing(_Borrower(self._devices, self._terms)) as borrower:
            while (pause := await in_thread(borrower.step)) is not None:
                await _sleep(loop, borrower.woken, pause)
            return borrower.claims.pop()


class _Borrower:
    """A place in the line. The ledger keeps the order, and the line only saves waiting for a poll.

    A task's steps run on other threads, and one may still be running when it is cancelled.
    """

    def __init__(self, devices: object, terms: Terms) -> None:
        self._devices, self._terms = devices, terms
        self._busy, self._has_left = threading.Lock(), False
        self._waiter: Waiter | None = None
        self.gpus: Collection[Device] = ()
        self.claims: list[Claim] = []  # the one that it got, until the caller takes it
        self.woken: futures.Future[None] = futures.Future()
        with _lock:
            self._ticket: int = max(ticket_now(), _line[-1]._ticket + 1 if _line else 0) % RANGE
            _line.append(self)

    def step(self) -> float | None:
        """The seconds to sleep unless it is woken, or None once it has a claim."""
        try:
            with self._busy:
                if self._has_left:  # a closed waiter sees no claims, and would take a held GPU
                    return None
                self.woken = futures.Future()
                if self._waiter is None:
                    self.gpus = gpus = children.gpus_of(self._devices)
                    self._waiter = Waiter(gpus, self._terms, gives_context_here, self._ticket)
                self.claims += filter(None, [self._waiter.attempt()])
                return None if self.claims else self._waiter.pause()
        finally:
            if self._has_left:
                self.close()

    def close(self) -> None:
        self._has_left = True
        with _lock, suppress(ValueError):  # it has been closed before, or this is a forked child
            _line.remove(self)
        if self._busy.acquire(blocking=False):
            for held in filter(None, [*self.claims, self._waiter]):
                held.close()
            self._busy.release()
        _wake_first(self.gpus)


def _wake_first(gpus: Collection[Device]) -> None:
    line = _line.copy()
    for gpu in gpus:
        if first := next((each for each in line if gpu in each.gpus), None):
            with suppress(futures.InvalidStateError):  # it has been woken already
                first.woken.set_result(None)


async def _sleep(library: Any, woken: futures.Future[None], seconds: float) -> None:
    if library.__name__ == "asyncio":
        await library.wait([library.wrap_future(woken)], timeout=seconds)
        return
    token = library.lowlevel.current_trio_token()
    with library.move_on_after(seconds) as sleep:
        woken.add_done_callback(lambda _: token.run_sync_soon(sleep.cancel))
        await library.sleep_forever()


def _is_held_on_this_thread() -> bool:
    return any(loan.thread == threading.get_ident() for loan in _loans.copy())


os.register_at_fork(after_in_child=_loans.clear)
os.register_at_fork(after_in_child=_line.clear)
borrow_gpu.__module__ = "threadctx"
