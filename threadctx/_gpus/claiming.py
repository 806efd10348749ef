"""A claim, and taking one at once: for a worker, or by joining the claim of a whole command."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from threadctx._driver.devices import Device
from threadctx._gpus import free_memory, ledger
from threadctx._gpus.loads import by_load

# `threadctx claim` tells its command which claims are held for it.
SHARED_VARIABLE = "THREADCTX_CLAIM"


class Claim(ledger.Ledger):
    """Lasts until it is closed or its process ends. A forked child does not have it."""

    def __init__(self) -> None:
        super().__init__()
        self.gpus: dict[Device, int] = {}  # with its place on each

    @property
    def gpu(self) -> Device:
        return next(iter(self.gpus))

    def rename(self, pid: int) -> None:
        """Shows it as the claim of the child for which it is held."""
        with self.choosing_lock():
            old, self.gpus[self.gpu] = self.gpus[self.gpu], self.hold(self.gpu.uuid, pid)
            self.unmark(self.gpu.uuid, old, 1)

    @contextlib.contextmanager
    def closed_on_error(self) -> Iterator[Claim]:
        try:
            yield self
        except BaseException:
            self.close()
            raise

    def as_variable(self) -> str:
        return ",".join(f"{gpu.uuid}@{place}" for gpu, place in self.gpus.items())


def best_first(
    gpus: Sequence[Device], claims: Mapping[Device, int], free: Mapping[Device, int]
) -> list[Device]:
    """By the fewest claims, then the most free memory. One listed twice has twice the share."""
    return by_load(Counter(gpus), claims, {gpu: -size for gpu, size in free.items()})


def take(gpus: Sequence[Device], pid: int | None = None) -> Claim:
    """Claims the best of `gpus`, and never waits."""
    free = free_memory.for_ties(gpus)
    with Claim().closed_on_error() as claim, claim.choosing_lock():
        gpu = best_first(gpus, {gpu: len(claim.places(gpu.uuid)) for gpu in set(gpus)}, free)[0]
        claim.gpus[gpu] = claim.hold(gpu.uuid, pid or os.getpid())
    return claim


def claimed(gpus: Sequence[Device]) -> list[Device]:
    """Each of `gpus`, once for each claim on it."""
    with ledger.view() as claims:
        return [gpu for gpu in set(gpus) for _ in claims.places(gpu.uuid)]


def commands_places() -> dict[str, int]:
    """The claims that `threadctx claim` took for this program, by UUID."""
    pairs = (entry.partition("@") for entry in os.environ.get(SHARED_VARIABLE, "").split(","))
    return {uuid: int(place) % ledger.RANGE for uuid, _, place in pairs if place.isdecimal()}


def join(gpus: Sequence[Device], count: int) -> Claim | None:
    """Joins the command's claim, and so never waits for it. Its processes spread over its GPUs.

    All of them lock the same places, so the claim counts once, and lasts until all have gone.
    """
    places = commands_places()
    listed = {gpu: places[gpu.uuid] for gpu in gpus if gpu.uuid in places}
    if not listed:
        return None
    with Claim().closed_on_error() as claim, claim.choosing_lock():
        shared = {gpu: place for gpu, place in listed.items() if place in claim.places(gpu.uuid)}
        if len(shared) < count:
            claim.close()
            return None
        for gpu, place in shared.items():
            claim.mark(gpu.uuid, place)
        names = {gpu: f"inside {gpu.uuid}@{place}" for gpu, place in shared.items()}
        for gpu in sorted(shared, key=lambda gpu: len(claim.places(names[gpu])))[:count]:
            claim.hold(names[gpu], os.getpid())
            claim.gpus[gpu] = shared[gpu]
    return claim
