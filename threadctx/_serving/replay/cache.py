"""One replica's recordings, and how often the calls that have none have come."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable
from typing import Any, Generic, Protocol, TypeVar

from threadctx._driver.devices import devices
from threadctx._serving.replay.policy import Action, History, Purpose, Safety, decide

SHARE_OF_MEMORY = 0.25  # of each GPU's, for one pool's recordings
BEING_RECORDED = "it was being recorded"
TOO_RARE = "these shapes and values have not come often enough yet"

_MAX_RECORDINGS, _MAX_KEYS = 512, 1024
_MIN_PATIENCE, _MAX_PATIENCE = 3, 256
_REPLAYS_THAT_PAY = 2048


class NotRecorded(Exception):
    """Its text is the reason."""


class Recording(Protocol):
    @property
    def memory(self) -> Iterable[Any]:
        """What it keeps alive, each with a `size` in bytes. Recordings may share a part."""


_Recording = TypeVar("_Recording", bound=Recording)


def budget_on(device: int, caches: int) -> int:
    """The bytes for each of a pool's caches on a GPU."""
    return int(devices()[device].total_memory * SHARE_OF_MEMORY / caches)


class GraphCache(Generic[_Recording]):
    """Beyond `budget` bytes, the least recently used recordings are dropped.

    A recording costs a few calls, so each drop makes the next one wait twice as many.
    """

    def __init__(self, budget: int) -> None:
        self.budget, self._patience, self._replays_since_drop = budget, _MIN_PATIENCE, 0
        self.recordings: OrderedDict[Hashable, _Recording] = OrderedDict()
        self._misses: OrderedDict[Hashable, tuple[int, str]] = OrderedDict()  # a count and a reason

    def find(self, key: Hashable) -> _Recording | None:
        """For a call that is safe to replay."""
        if (recording := self.recordings.get(key)) is not None:
            self.recordings.move_to_end(key)
            self._replays_since_drop += 1
        return recording

    def action_for(self, key: Hashable, safety: Safety, purpose: Purpose) -> Action:
        """Also counts the call."""
        if self.find(key) is not None:
            return decide(safety, History.RECORDED, purpose)
        count, reason = self._misses.get(key, (0, TOO_RARE))
        self._note_miss(key, count := count + (purpose is Purpose.SERVE), reason)
        history = History.FREQUENT if count >= self._patience else History.RARE
        return decide(safety, History.FAILED if count < 0 else history, purpose)

    def skip_reason(self, key: Hashable) -> str:
        """Why a call that is safe to record was only run."""
        return self._misses.get(key, (0, TOO_RARE))[1]

    def add(self, key: Hashable, recording: _Recording) -> None:
        self._misses.pop(key, None)
        self.recordings[key] = recording
        kept, parts = 0, dict[int, int]()
        for each in reversed(self.recordings.values()):
            parts.update({id(part): part.size for part in each.memory})
            kept += sum(parts.values()) <= self.budget
        self.keep_newest(min(max(kept, 1), _MAX_RECORDINGS))

    def note_failure(self, key: Hashable, reason: str) -> None:
        """It is tried again much later, since memory may have come free."""
        self._note_miss(key, -_MAX_PATIENCE, reason)

    def keep_newest(self, count: int) -> None:
        if len(self.recordings) > count:
            has_paid, self._replays_since_drop = self._replays_since_drop >= _REPLAYS_THAT_PAY, 0
            self._patience = _MIN_PATIENCE if has_paid else min(2 * self._patience, _MAX_PATIENCE)
        while len(self.recordings) > count:
            self.recordings.popitem(last=False)

    def _note_miss(self, key: Hashable, count: int, reason: str) -> None:
        self._misses[key] = count, reason
        self._misses.move_to_end(key)
        if len(self._misses) > _MAX_KEYS:
            self._misses.popitem(last=False)


def replay_stats(counts: Iterable[dict[str | None, int]]) -> dict[str, Any]:
    """Each dict has calls by the reason that they were not replayed, or under None."""
    total = sum((Counter(each.copy()) for each in counts), Counter[Any]())
    return {"replayed": total.pop(None, 0), "not_replayed_because": dict(total)}
