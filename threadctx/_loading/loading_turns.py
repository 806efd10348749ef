"""Lets loaders wait for each other without deadlock.

Loaders take turns because libraries change their globals while they load: two calls of
`from_pretrained` at once give untied weights or the wrong dtype. A loader may call another, on a
thread that it waits for. So a turn is lent to any thread that its holder's frames are waiting for.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import TracebackType

from threadctx._errors import ThreadCtxError

_RECHECK_SECONDS = 0.05  # poll, since a holder that starts to join a thread notifies nobody
_WAITING_MODULES = ("threading", "concurrent.futures._base")


class Turn:
    """A lock that can be lent."""

    def __init__(self) -> None:
        self.holders: list[int] = []  # thread identifiers; each has lent it to the next


class Waiting:
    """Who waits for whom in this process. `changed` guards every Turn."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.loading = Turn()
        self._blockers: dict[int, Callable[[], Turn | int]] = {}

    def until(self, is_ready: Callable[[], bool], blocker: Callable[[], Turn | int]) -> None:
        """`blocker()` is the turn or the thread that is in the way. Needs `changed`."""
        me = threading.get_ident()
        self._blockers[me] = blocker
        try:
            while not is_ready():
                self.changed.wait(_RECHECK_SECONDS)
        finally:
            self._blockers.pop(me, None)

    def is_open(self, turn: Turn) -> bool:
        return not turn.holders or self.waits_for_me(turn.holders[-1], through_turns=True)

    def waits_for_me(self, thread: int, *, through_turns: bool = False) -> bool:
        seen = set()
        while thread != threading.get_ident():
            if thread not in self._blockers:
                return _joins_this_thread(thread)
            seen.add(thread)
            blocker = self._blockers[thread]()
            if isinstance(blocker, Turn):
                if not through_turns or not blocker.holders:
                    return False
                blocker = blocker.holders[-1]
            if blocker in seen:
                return False
            thread = blocker
        return True

    @contextmanager
    def take(self, turn: Turn) -> Iterator[None]:
        with self.changed:
            self.until(lambda: self.is_open(turn), lambda: turn)
            turn.holders.append(threading.get_ident())
        try:
            yield
        finally:
            self.release(turn)

    def release(self, turn: Turn) -> None:
        with self.changed:
            turn.holders.remove(threading.get_ident())
            self.changed.notify_all()


class Attempt:
    """A first load in one place, which all who ask meanwhile share. Its methods need `changed`."""

    def __init__(self, loader: object) -> None:
        self._loader = loader
        self._runner: int | None = None
        self.is_over = False
        self.failure: tuple[Exception, TracebackType | None] | None = None

    def join(self, waiting: Waiting, turn: Turn) -> bool:
        """Takes `turn` and returns True if this thread is to run it. Otherwise waits for it."""

        def is_ready() -> bool:
            if self.is_over or self._runner is None:
                return self.is_over or waiting.is_open(turn)
            if waiting.waits_for_me(self._runner):
                raise ThreadCtxError(
                    f"The loader {self._loader!r} waits for its own result, by calling itself or "
                    "through another loader. Move what they share into a loader of its own."
                )
            return False

        waiting.until(is_ready, lambda: self._blocker(turn))
        if self.failure:
            raise self.failure[0].with_traceback(self.failure[1])
        if not self.is_over:
            self._runner = threading.get_ident()
            turn.holders.append(self._runner)
        return not self.is_over

    def _blocker(self, turn: Turn) -> Turn | int:
        # A thread that is about to wake must not look blocked, so it waits for an empty Turn.
        return Turn() if self.is_over else self._runner or turn

    def outlast(self, waiting: Waiting) -> None:
        """Waits for it to end, if it has begun and can end without this thread."""
        if (runner := self._runner) is not None:
            waiting.until(
                lambda: self.is_over or waiting.waits_for_me(runner),
                lambda: self._blocker(waiting.loading),
            )


_by_era: dict[object, Waiting] = {}


def in_this_process() -> Waiting:
    # Key by PID: a lock inherited through a fork may never be released. Key by get_ident, which
    # gevent replaces: a lock from before that takes all greenlets for one holder.
    era = os.getpid(), threading.get_ident
    return _by_era.get(era) or _by_era.setdefault(era, Waiting())


def _joins_this_thread(thread: int) -> bool:
    """Whether `thread` is blocked on this one, or on the future that this one is working on."""
    mine: list[object] = [threading.current_thread()]
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "concurrent.futures.thread":
            mine += filter(
                None, (getattr(each, "future", None) for each in frame.f_locals.values())
            )
    waiting = sys._current_frames().get(thread)
    while waiting is not None and waiting.f_globals.get("__name__") in _WAITING_MODULES:
        if waiting.f_code.co_name in ("join", "result", "exception", "wait", "as_completed"):
            held = list(waiting.f_locals.values())
            held += [
                item for each in held if type(each) in (set, list, tuple) for item in list(each)
            ]
            if any(each is own for each in held for own in mine):
                return True
        waiting = waiting.f_back
    return False
