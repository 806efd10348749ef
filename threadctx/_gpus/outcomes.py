"""Sets a GPU aside when work keeps failing there, while the same kind succeeds on others."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Hashable
from time import monotonic
from traceback import format_exception_only

from threadctx._errors import DriverError
from threadctx._gpus import health
from threadctx._locks import ForkSafeLock

MIN_STREAK, ODDS, MAX_KINDS = 5, 10**9, 256
FIRST_REST, MAX_REST = 0.01, 1.0

jitter = random.Random().uniform  # not the shared generator, which the program may have seeded


class _Record:
    """One kind of work on one GPU."""

    def __init__(self) -> None:
        self.successes = self.failures = self.streak = 0
        self.ended_at = 0.0
        self.successes_elsewhere = 0  # at the streak's latest failure
        self.before_streak: dict[int, tuple[int, int]] = {}  # the other GPUs' counts


class _Kind:
    def __init__(self) -> None:
        self.records = defaultdict[int, _Record](_Record)
        self.seconds, self.first_seen = 0.0, monotonic()


class Outcomes:
    """One for each pool, middleware or executor that has several GPUs."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}
        self._lock = ForkSafeLock()

    def succeeded(self, gpu: int, seconds: float, kind: Hashable = None) -> None:
        """Once the GPU's delay has passed, a success at a kind that was failing restores it."""
        with self._lock:
            work = self._kind(kind)
            work.seconds += (seconds - work.seconds) / 8 if work.seconds else seconds
            own = work.records[gpu]
            own.successes += 1
            own.ended_at = monotonic()
            if gpu in health.failures:
                if health.wait_for(gpu):
                    return  # this work started before the GPU was set aside
                health.restore(gpu, by_work=own.streak > 0)
            own.streak = 0

    def failed(self, gpu: int, error: object, kind: Hashable = None) -> float:
        """May set the GPU aside. Returns the seconds for which the work still counts as load."""
        with self._lock:
            work = self._kind(kind)
            own = work.records[gpu]
            others = {number: each for number, each in work.records.items() if number != gpu}
            own.failures += 1
            own.ended_at = monotonic()
            if _extend_streak(own, others) and _is_beyond_chance(own, others):
                health.set_aside(gpu, _cause(error), by_work=True)
            # The rest outlasts a gap in the work, and varies by several calls, or every nth call
            # would meet the same GPU.
            gap = own.ended_at - max([work.first_seen, *(e.ended_at for e in others.values())])
            return min(max(work.seconds or FIRST_REST, gap) * jitter(1, 4), MAX_REST)

    def _kind(self, kind: Hashable) -> _Kind:
        """Keeps those that were used last."""
        work = self._kinds[kind] = self._kinds.pop(kind) if kind in self._kinds else _Kind()
        if len(self._kinds) > MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
        return work


def _extend_streak(own: _Record, others: dict[int, _Record]) -> bool:
    """A failure counts only if another GPU has succeeded since the last one that counted."""
    successes = sum(each.successes for each in others.values())
    if successes == own.successes_elsewhere:
        return False
    if not own.streak:
        own.before_streak = {gpu: (each.successes, each.failures) for gpu, each in others.items()}
    own.streak, own.successes_elsewhere = own.streak + 1, successes
    return own.streak >= MIN_STREAK


def _is_beyond_chance(own: _Record, others: dict[int, _Record]) -> bool:
    """Fisher's exact test, against the GPUs that have worked during the streak and still do."""
    runs = failures = own.streak
    for gpu, each in others.items():
        old_successes, old_failures = own.before_streak.get(gpu, (0, 0))
        if each.successes > old_successes and not health.wait_for(gpu):
            failures += each.failures - old_failures
            runs += each.failures - old_failures + each.successes - old_successes
    return math.comb(runs, own.streak) > ODDS * math.comb(failures, own.streak)


def _cause(error: object) -> DriverError:
    if isinstance(error, BaseException):
        error = format_exception_only(type(error), error)[0].strip()
    text = f"Work that succeeds on other GPUs keeps failing here, with {error!s:.300}"
    return DriverError(text, 999, "CUDA_ERROR_UNKNOWN", "")
