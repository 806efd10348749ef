"""Which GPUs this process has set aside, why, and when each is to be tried again."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from time import monotonic
from typing import NamedTuple

from threadctx._errors import DriverError
from threadctx._locks import ForkSafeLock

FIRST_DELAY, MAX_DELAY = 1.0, 60.0

_log = logging.getLogger("threadctx")
_lock = ForkSafeLock()


class Failure(NamedTuple):
    error: DriverError
    delay: float
    retry_at: float
    by_work: bool  # it gives a context, so only work can show that it has recovered


failures: dict[int, Failure] = {}  # by the GPU's number
_last_failures: dict[int, Failure] = {}  # of those that have returned, in case that does not last


def failing_gpus() -> dict[int, str]:
    """Each GPU that this process has set aside, by number, and why. Initialises nothing.

    For example:

        is_degraded = bool(failing_gpus())
    """
    return {gpu: str(failure.error) for gpu, failure in sorted(failures.copy().items())}


def next_delay(delay: float) -> float:
    return min(2 * delay or FIRST_DELAY, MAX_DELAY)


def set_aside(
    gpu: int, error: DriverError, *, for_good: bool = False, by_work: bool = False
) -> None:
    # A copy, since the original's traceback keeps its caller's frames alive.
    error = DriverError(str(error), error.code, error.name, error.call)
    with _lock:
        is_new, now = gpu not in failures, monotonic()
        last = failures.get(gpu) or _last_failures.get(gpu)
        if not is_new and not for_good and wait_for(gpu):
            return  # several callers met the same failure
        is_repeat = last is not None and (not is_new or now < last.retry_at + MAX_DELAY)
        delay = math.inf if for_good else next_delay(last.delay if last and is_repeat else 0)
        failures[gpu] = Failure(error, delay, now + delay, by_work)
    if is_new:
        _log.warning("cuda%d is set aside: %s", gpu, error)


def restore(gpu: int, *, by_work: bool = False) -> None:
    with _lock:
        if (failure := failures.get(gpu)) is None or failure.delay == math.inf:
            return
        if failure.by_work and not by_work and monotonic() < failure.retry_at + MAX_DELAY:
            return  # later than that, the work that failed has stopped coming
        _last_failures[gpu] = failures.pop(gpu)
    log_return(gpu)


def log_return(gpu: int) -> None:
    _log.warning("cuda%d works again, and is back in use.", gpu)


def wait_for(gpu: int | None) -> float:
    """The seconds until it may be tried, or 0."""
    failure = failures.get(gpu)  # type: ignore[arg-type]
    return max(failure.retry_at - monotonic(), 0) if failure else 0


def lasting_error() -> DriverError | None:
    """The sticky error for which a GPU has been set aside for good."""
    return next((each.error for each in failures.copy().values() if each.delay == math.inf), None)


def all_failing(gpus: Iterable[int | None]) -> DriverError:
    known = {**_last_failures, **failures}
    causes = {gpu: known[gpu].error for gpu in sorted(known.keys() & set(gpus))}
    first, *others = causes.values()
    text = " ".join(f"cuda{gpu}: {error}" for gpu, error in causes.items())
    text = f"Every GPU that this work may use is failing. {text}" if others else str(first)
    return DriverError(text, first.code, first.name, first.call)


def forget() -> None:
    """For a process whose GPUs have been given new numbers."""
    failures.clear()
    _last_failures.clear()


failing_gpus.__module__ = "threadctx"
