"""A claim and a scope together, for one block or one call."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import Any, TypeVar, cast

from threadctx._driver.devices import Device
from threadctx._errors import DriverError, ScopeError
from threadctx._follow.tasks import running_loop
from threadctx._gpus import children, probing
from threadctx._gpus.borrowers import Borrower, wake_first
from threadctx._gpus.claiming import Claim
from threadctx._gpus.waiting import Terms, Waiter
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
            if is_last and self.claim.is_held and self.claim.gpu != children.CPU:
                _free_caches(self.claim.gpu)
        finally:
            self.claim.release()
            wake_first(self.claim.gpus)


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
            if loan.claim.is_held and loan.claim.gpu in children.gpus_of(self._devices):
                with _lock:
                    if loan.users:
                        loan.users += 1
                        return loan
        return None

    def _waiter(self, borrower: Borrower) -> Waiter:
        gpus = borrower.gpus = children.gpus_of(self._devices)
        return Waiter(gpus, self._terms, probing.gives_context_here, ticket=borrower.ticket)

    def _wait(self, is_in_coroutine: bool) -> Claim:
        with closing(Borrower()) as borrower, closing(self._waiter(borrower)) as waiter:
            while True:
                sleep = borrower.thread_sleeper()
                if (claim := waiter.attempt()) is not None:
                    return claim
                pause = waiter.pause()
                if is_in_coroutine or (running_loop() and _is_held_on_this_thread()):
                    raise ScopeError(_WOULD_BLOCK)
                sleep(pause)

    async def _await(self) -> Claim:
        if (loop := running_loop()) is None:
            raise ScopeError("`async with borrow_gpu()` needs asyncio or trio. Use a plain `with`.")
        in_thread = loop.to_thread.run_sync if loop.__name__ == "trio" else loop.to_thread
        with closing(Borrower()) as borrower:
            wait = _ThreadedWait(functools.partial(self._waiter, borrower))
            try:
                while True:
                    sleep = borrower.task_sleeper(loop)
                    if (pause := await in_thread(wait.step)) is None:
                        return wait.claims.pop()
                    await sleep(pause)
            finally:
                wait.end()


class _ThreadedWait:
    """A Waiter whose steps run on other threads, and may still be running when it is cancelled."""

    def __init__(self, make: Callable[[], Waiter]) -> None:
        self._make, self._has_ended = make, False
        self._busy = threading.Lock()
        self._waiters: list[Waiter] = []
        self.claims: list[Claim] = []

    def step(self) -> float | None:
        try:
            with self._busy:
                self._waiters = self._waiters or [self._make()]
                self.claims += filter(None, [self._waiters[0].attempt()])
                return None if self.claims else self._waiters[0].pause()
        finally:
            if self._has_ended:
                self.end()

    def end(self) -> None:
        self._has_ended = True
        if self._busy.acquire(blocking=False):
            while self.claims:
                self.claims.pop().release()
            while self._waiters:
                self._waiters.pop().close()
            self._busy.release()


def _is_held_on_this_thread() -> bool:
    return any(loan.thread == threading.get_ident() for loan in _loans.copy())


os.register_at_fork(after_in_child=_loans.clear)
borrow_gpu.__module__ = "threadctx"
