"""Assigns GPUs by one of two policies, round-robin or least load, and skips failing ones.

Under both, a GPU that is listed twice gets twice as much.
"""

from __future__ import annotations

import heapq
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import count
from time import monotonic

from threadctx._errors import DriverError
from threadctx._gpus import health
from threadctx._gpus.loads import by_load
from threadctx._gpus.outcomes import Outcomes, jitter
from threadctx._scope.scope import Binding


def gives_context(gpu: Binding) -> bool:
    """Makes its context if need be, and sets it aside or restores it."""
    try:
        gpu.handle  # noqa: B018
    except DriverError as error:
        if error.call != "cuDevicePrimaryCtxRetain" or gpu.device is None:
            raise  # the driver cannot start, or the program has destroyed a context of its own
        health.set_aside(gpu.device, error)
        return False
    if health.failures and gpu.device is not None:
        health.restore(gpu.device)
    return True


def is_working(gpu: Binding) -> bool:
    """As `gives_context`, but one that is set aside is tried only when its delay has passed."""
    return not (health.failures and health.wait_for(gpu.device)) and gives_context(gpu)


def first_working(gpus: Sequence[Binding], order: Iterable[int]) -> int:
    """The first position in `order` whose GPU works. A GPU that was named alone is always tried."""
    for at in order:
        if is_working(gpus[at]):
            return at
    if len({gpu.device for gpu in gpus}) > 1:
        raise health.all_failing(gpu.device for gpu in gpus)
    gpus[0].handle  # noqa: B018
    gives_context(gpus[0])
    return 0


class RoundRobin:
    """For threads and replicas, which keep their GPU."""

    def __init__(self, gpus: Sequence[Binding]) -> None:
        self.gpus, self._assigned, self._moved = gpus, count(), count()

    def next_gpu(self) -> Binding:
        """Initialises nothing."""
        return self.gpus[next(self._assigned) % len(self.gpus)]

    def working(self, assigned: Binding, last: Binding | None = None) -> Binding:
        """`assigned`; or while that is failing, the `last` stand-in, or else the next one."""
        for gpu in (assigned, last):
            if gpu is not None and is_working(gpu):
                return gpu
        order = [at for at, gpu in enumerate(self.gpus) if not health.wait_for(gpu.device)]
        first = next(self._moved) % max(len(order), 1)
        return self.gpus[first_working(self.gpus, order[first:] + order[:first])]


class LeastBusy:
    """For requests. Of GPUs that are equally busy, it picks the one longest unused.

    A request counts for as long as it holds its ticket, a weak reference. So nothing has to be
    released, and no signal handler or finaliser can make the count wrong.
    """

    def __init__(self, gpus: Sequence[Binding]) -> None:
        self._gpus, self._uses = gpus, count(1)
        self._shares, self._last_use = dict.fromkeys(range(len(gpus)), 1), dict[int, float]()
        self._markers = [set[None]() for _ in gpus]
        self._resting: list[tuple[float, int, object]] = []  # failed requests' tickets, in a heap
        self.outcomes = Outcomes() if len({gpu._ref for gpu in gpus}) > 1 else None

    def take(self) -> tuple[Binding, object]:
        """A GPU that has a context, and the ticket."""
        if self._resting:
            self._end_rests()
        loads = dict(enumerate(map(weakref.getweakrefcount, self._markers)))
        at, *others = by_load(self._shares, loads, self._last_use)
        ticket = self._ticket(at)  # first, since making a context takes long
        if not is_working(self._gpus[at]):
            at = first_working(self._gpus, others)
            ticket = self._ticket(at)
        return self._gpus[at], ticket

    def _ticket(self, at: int) -> object:
        self._last_use[at] = next(self._uses)
        return weakref.ref(self._markers[at], id)  # a callback makes it a new one

    def rest(self, gpu: Binding, seconds: float) -> None:
        """Counts a failed request for `seconds` more, so that failing quickly attracts no work."""
        for at in (at for at, each in enumerate(self._gpus) if each is gpu):
            ticket = self._ticket(at)
            self._last_use[at] += jitter(0, len(self._gpus))  # or every nth request would meet it
            heapq.heappush(self._resting, (monotonic() + seconds, id(ticket), ticket))

    def _end_rests(self) -> None:
        with suppress(IndexError):
            while self._resting[0][0] <= monotonic():
                heapq.heappop(self._resting)

    def is_idle(self) -> bool:
        self._end_rests()
        return not any(map(weakref.getweakrefcount, self._markers))
