"""Generators that a replica returns. Each holds that replica until it ends or is dropped."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator
from contextvars import ContextVar
from functools import partial
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._follow.pausing import PausedScopes
from threadctx._scope.scope import Binding
from threadctx._serving.futures import loop_waiter
from threadctx._serving.items import owned
from threadctx._serving.requests import Call, Request
from threadctx._serving.scheduler import Scheduler

LAZY = frozenset((GeneratorType, AsyncGeneratorType, CoroutineType))

_PATIENCE = 5.0  # seconds for which a stream's reader may be waiting for its own stream to end
_task: ContextVar[object] = ContextVar("threadctx reader")


def this_reader() -> object:
    """A server's thread takes many requests, but each in a context of its own."""
    if _task.get(None) is None:
        _task.set(object())
    return threading.get_ident(), _task.get()


class Lease:
    """One stream's hold on its replica."""

    def __init__(self, streams: Streams, replica: int, reader: object) -> None:
        self.streams, self.slot, self.process = (
            streams,
            streams.scheduler.slots[replica],
            os.getpid(),
        )
        self.reader, self.last_read = reader, time.monotonic()
        streams.scheduler.hold(self.slot)
        streams.add(self)

    def start(self, function: Callable[[], Any], *notice: Any) -> Request:
        """On the replica's thread."""
        request = Request(Call(), None, *notice)
        return self.streams.scheduler.start_on(self.slot, request, lambda *_: [function()])

    def end(self) -> None:
        if self in self.streams and self.process == os.getpid():
            self.streams.remove(self)
            self.streams.scheduler.let_go(self.slot)


class Streams(set[Lease]):
    scheduler: Scheduler

    def open(self, replica: int, gpu: Binding | None, body: Any, reader: object) -> Any:
        self.refuse_coroutine(body)
        if isinstance(body, GeneratorType):
            return Stream(Lease(self, replica, reader), gpu, body)
        bound = body if gpu is None else gpu(_relay)(body)
        return _leased(bound, _EndWhenDropped(Lease(self, replica, None)))

    @staticmethod
    def refuse_coroutine(result: Any) -> None:
        if isinstance(result, CoroutineType):
            result.close()
            raise ThreadCtxError(
                "The replica returned a coroutine, which would run after its call had ended. Serve "
                "a plain function, and call it with `await pool.acall(...)`."
            )

    def has(self, result: object) -> bool:
        return isinstance(result, (Stream, AsyncGeneratorType))

    def notice_drops(self) -> None:
        """With no GIL, what another thread has dropped is freed once its maker runs any Python."""

    def are_idle(self) -> bool:
        """Whether nothing but streams keeps a closed pool from finishing."""
        return time.monotonic() - max((each.last_read for each in [*self]), default=0) > 0.1

    def check_wait(self) -> None:
        own = [lease for lease in [*self] if lease.reader == this_reader()]
        if len({lease.slot for lease in own}) == len(self.scheduler.slots) and all(
            time.monotonic() - lease.last_read > _PATIENCE for lease in own
        ):
            raise ThreadCtxError(
                "This would wait for ever: each replica is held by a stream that this thread has "
                "not finished. Read a stream to its end, or close it, before you open another."
            )


class Stream(Generator[Any, Any, Any]):
    """The replica's generator, run step by step on the replica's thread.

    `async for` reads it too, and leaves the event loop free meanwhile.
    """

    def __init__(self, lease: Lease, gpu: Binding | None, body: Generator[Any, Any, Any]) -> None:
        self._lease, self._steps = lease, _Steps(lease, PausedScopes(gpu), body)

    def send(self, value: Any) -> Any:
        return self._step("send", value)

    def throw(self, *error: Any) -> Any:
        return self._step("throw", *error)

    def close(self) -> None:
        self._step("close")

    def _step(self, *step: Any) -> Any:
        if self._lease not in self._lease.streams:
            return self._steps.take(*step)
        self._lease.reader = this_reader()
        return self._lease.start(partial(self._steps.take, *step)).result()

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self._astep("send", None)
        except StopAsyncIteration:
            raise
        except BaseException:  # as when its client has left
            self.__del__()
            raise

    async def aclose(self) -> None:
        await self._astep("close")

    async def _astep(self, *step: Any) -> Any:
        take: Callable[[], Any] = partial(self._steps.take, *step)
        if self._lease in self._lease.streams:
            (wait, *notice), self._lease.reader = loop_waiter(), None
            take = self._lease.start(take, *notice).result
            await wait()
        try:
            return take()
        except StopIteration:
            raise StopAsyncIteration from None

    def __del__(self) -> None:
        if self._lease in self._lease.streams:
            self._lease.start(partial(self._steps.take, "close"))


class _Steps:
    def __init__(self, lease: Lease, scopes: PausedScopes, body: Any) -> None:
        self._lease, self._scopes, self._body = lease, scopes, body

    def take(self, method: str, *args: Any) -> Any:
        try:
            return self._scopes.call(lambda: owned(getattr(self._body, method)(*args)))
        finally:
            self._lease.last_read = time.monotonic()
            if self._body.gi_frame is None:
                self._lease.end()


class _EndWhenDropped:
    """For an async generator that is never started, and so runs no `finally`."""

    def __init__(self, lease: Lease) -> None:
        self.lease = lease

    def __del__(self) -> None:
        if self.lease in self.lease.streams:
            self.lease.start(self.lease.end)


def _relay(body: Any) -> Any:
    return body


async def _leased(body: Any, guard: _EndWhenDropped) -> AsyncGenerator[Any, None]:
    """It awaits things of its reader's event loop, so it runs there."""
    try:
        async for item in body:
            guard.lease.last_read = time.monotonic()
            yield owned(item)
    finally:
        try:
            await body.aclose()
        finally:
            guard.lease.end()
