"""How a caller that does not block gets its result: by a future, or on its event loop."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import wait
from typing import Any, TypeVar

from threadctx._callbacks import CallbackThread, GuardedFuture
from threadctx._errors import ThreadCtxError
from threadctx._follow.tasks import running_loop
from threadctx._serving.locks import wait_unless_endless
from threadctx._serving.requests import Call, Request
from threadctx._serving.scheduler import Scheduler

_Result = TypeVar("_Result")


class PoolFuture(GuardedFuture[_Result]):
    """Waiting for it raises if it could never end."""

    def __init__(self, scheduler: Scheduler, call: Call, callbacks: CallbackThread) -> None:
        super().__init__(callbacks)
        self._scheduler = scheduler
        self._request = Request(call, self)
        scheduler.submit([self._request])

    def cancel(self) -> bool:
        try:
            return super().cancel()
        finally:
            if self.cancelled() and self._scheduler.withdraw(self._request):
                self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> _Result:
        try:
            self._check_wait(timeout)
            return super().result(timeout)
        finally:
            self = None  # type: ignore[assignment]  # or its error's traceback would hold it

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_wait(timeout)
        return super().exception(timeout)

    def _check_wait(self, timeout: float | None) -> None:
        if timeout is None and not self._request.is_done:
            wait_unless_endless(self._request, lambda seconds: wait([self], seconds).done)

    def _start(self) -> bool:
        return (self.cancelled() or not self.done()) and self.set_running_or_notify_cancel()


def loop_waiter() -> tuple[Callable[[], Any], Callable[..., object], Callable[[], object]]:
    """`await wait()` ends once any thread has called `schedule(notify)`. Returns those three."""
    if (library := running_loop()) is None:
        raise ThreadCtxError("Awaiting a pool needs asyncio or trio. Elsewhere, use submit().")
    if library.__name__ == "trio":
        event = library.Event()
        return event.wait, library.lowlevel.current_trio_token().run_sync_soon, event.set
    loop = library.get_running_loop()
    future = loop.create_future()
    return lambda: future, loop.call_soon_threadsafe, lambda: future.done() or future.set_result(0)
