"""Recordings within a budget of memory, and how often the calls that have none have come."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, Generic, Protocol, TypeVar

from threadctx._driver.devices import devices
from threadctx._serving.replay.launcher import launches
from threadctx._serving.replay.policy import Action, History, Purpose, Safety, decide

SHARE_OF_MEMORY = 0.25  # of each GPU's, for one pool's recordings
BEING_RECORDED = "it was being recorded"
NO_MEMORY = "there was no memory to record it"
TOO_RARE = "these shapes and values have not come often enough yet"

_MAX_RECORDINGS, _MAX_KEYS = 512, 1024
_MIN_PATIENCE, _MAX_PATIENCE = 3, 256
_REPLAYS_THAT_PAY = 2048


class NotRecorded(Exception):
    """Its text is the reason."""


class Recording(Protocol):
    @property
    def last_used(self) -> int:
        """What `launches()` was then."""

    @property
    def memory(self) -> Iterable[Any]:
        """What it keeps alive, each with a `size` in bytes. Recordings may share a part."""


_Recording = TypeVar("_Recording", bound=Recording)


def budget_on(device: int, caches: int, max_memory: int | None = None) -> int:
    """The bytes for each of a pool's caches on a GPU."""
    default = devices()[device].total_memory * SHARE_OF_MEMORY
    return int((default if max_memory is None else max_memory) / caches)


class GraphCache(Generic[_Recording]):
    """Beyond `budget` bytes, the least recently used recordings are dropped.

    A recording costs a few calls, so each drop makes the next one wait twice as many.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self._patience, self._last_drop = budget, _MIN_PATIENCE, launches()
        self.recordings: dict[Hashable, _Recording] = {}
        self._misses: OrderedDict[Hashable, tuple[int, str]] = OrderedDict()  # a count and a reason

    def action_for(self, key: Hashable, safety: Safety, purpose: Purpose) -> Action:
        """Also counts the call."""
        if key in self.recordings:
            return decide(safety, History.RECORDED, purpose)
        count, reason = self._misses.get(key, (0, TOO_RARE))
        self._note_miss(key, count := count + (purpose is Purpose.SERVE), reason)
        history = History.FREQUENT if count >= self._patience else History.RARE
        return decide(safety, History.FAILED if count < 0 else history, purpose)

    def skip_reason(self, key: Hashable) -> str:
        """Why a call that is safe to record was only run."""
        return self._misses.get(key, (0, TOO_RARE))[1]

    def add(self, key: Hashable, recording: _Recording) -> None:
        if sum(part.size for part in recording.memory) > self.budget:
            raise NotRecorded(NO_MEMORY)
        self._misses.pop(key, None)
        self.recordings[key] = recording
        if len(self.recordings) <= _MAX_RECORDINGS and self.memory() <= self.budget:
            return
        kept, parts = 0, dict[int, int]()
        for each in self._newest_first().values():
            parts.update({id(part): part.size for part in each.memory})
            kept += sum(parts.values()) <= self.budget
        self.keep_newest(min(kept, _MAX_RECORDINGS))

    def memory(self) -> int:
        held = list(self.recordings.values())
        return sum({id(part): part.size for each in held for part in each.memory}.values())

    def _newest_first(self) -> dict[Hashable, _Recording]:
        return dict(sorted(self.recordings.items(), key=lambda item: -item[1].last_used))

    def note_failure(self, key: Hashable, reason: str) -> None:
        """It is tried again much later, since memory may have come free."""
        self._note_miss(key, -_MAX_PATIENCE, reason)

    def keep_newest(self, count: int) -> None:
        if len(self.recordings) > count:
            has_paid, self._last_drop = (
                launches() - self._last_drop >= _REPLAYS_THAT_PAY,
                launches(),
            )
            self._patience = _MIN_PATIENCE if has_paid else min(2 * self._patience, _MAX_PATIENCE)
            for key in list(self._newest_first())[count:]:
                del self.recordings[key]

    def _note_miss(self, key: Hashable, count: int, reason: str) -> None:
        self._misses[key] = count, reason
        self._misses.move_to_end(key)
        if len(self._misses) > _MAX_KEYS:
            self._misses.popitem(last=False)


def replay_stats(counts: Iterable[dict[str | None, int]]) -> dict[str, Any]:
    """Each dict has calls by the reason that they were not replayed, or under None."""
    total = sum((Counter(each.copy()) for each in counts), Counter[Any]())
    return {"replayed": total.pop(None, 0), "not_replayed_because": dict(total)}
