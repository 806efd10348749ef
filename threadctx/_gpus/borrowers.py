"""This process's waiting borrowers, in the order that they came, and how each sleeps."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any

from threadctx._driver.devices import Device
from threadctx._gpus.ledger import RANGE
from threadctx._gpus.waiting import ticket_now
from threadctx._locks import ForkSafeLock

_lock = ForkSafeLock()
_line: list[Borrower] = []


class Borrower:
    """A place in the line. The ledger keeps the order, and this only saves waiting for a poll."""

    def __init__(self) -> None:
        self.gpus: Collection[Device] = ()  # those that it is waiting for
        self.wake: Callable[[], object] = int
        with _lock:
            self.ticket: int = max(ticket_now(), _line[-1].ticket + 1 if _line else 0) % RANGE
            _line.append(self)

    def close(self) -> None:
        with _lock, suppress(ValueError):  # a forked child starts with an empty line
            _line.remove(self)
        wake_first(self.gpus)

    def thread_sleeper(self) -> Callable[[float], object]:
        """A sleep that ends early if it has been woken since this call."""
        woken = threading.Event()
        self.wake = woken.set
        return woken.wait

    def task_sleeper(self, library: Any) -> Callable[[float], Any]:
        """The same for a task of asyncio or trio."""
        woken = library.Event()
        if library.__name__ == "trio":
            self.wake = partial(library.lowlevel.current_trio_token().run_sync_soon, woken.set)
            return partial(_sleep_in_trio, library, woken)
        self.wake = partial(library.get_running_loop().call_soon_threadsafe, woken.set)
        return partial(_sleep_in_asyncio, library, woken)


def wake_first(gpus: Collection[Device]) -> None:
    line = _line.copy()
    for gpu in gpus:
        if first := next((each for each in line if gpu in each.gpus), None):
            with suppress(RuntimeError):  # its loop has closed
                first.wake()


async def _sleep_in_trio(trio: Any, woken: Any, seconds: float) -> None:
    with trio.move_on_after(seconds):
        await woken.wait()


async def _sleep_in_asyncio(asyncio: Any, woken: Any, seconds: float) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, woken.set)
    try:
        await woken.wait()
    finally:
        timer.cancel()


os.register_at_fork(after_in_child=_line.clear)
