"""A claim, and taking one at once: for a worker, or by joining the claim of a whole command."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from threadctx._driver.devices import Device
from threadctx._gpus import ledger
from threadctx._gpus.free_memory import Meter
from threadctx._gpus.ledger import Ledger
from threadctx._gpus.loads import by_load

# `threadctx claim` tells its command which claims are held for it.
SHARED_VARIABLE = "THREADCTX_CLAIM"


class Claim:
    """Lasts until it is released or its process ends. A forked child does not have it."""

    def __init__(self, gpus: list[Device], ledger: Ledger) -> None:
        self.gpus, self.gpu, self.ledger = gpus, gpus[0], ledger

    @property
    def is_held(self) -> bool:
        return bool(self.ledger.held)

    def rename(self, pid: int) -> None:
        """Shows it as the claim of the child for which it is held."""
        with self.ledger.choosing_lock():
            self.ledger.hold(self.gpu.uuid, pid)

    def release(self) -> None:
        self.ledger.close()

    def as_variable(self) -> str:
        return ",".join(f"{gpu.uuid}@{self.ledger.held[gpu.uuid]}" for gpu in self.gpus)


def best_first(
    gpus: Sequence[Device], claims: Mapping[Device, int], free: Mapping[Device, int]
) -> list[Device]:
    """By the fewest claims, then the most free memory. One listed twice stays listed twice."""
    ranked = by_load(Counter(gpus), claims, {gpu: -size for gpu, size in free.items()})
    return sorted(gpus, key=ranked.index)


def take(
    gpus: Sequence[Device],
    pid: int | None = None,
    choose: Callable[[list[Device]], Device] = lambda ranked: ranked[0],
) -> Claim:
    """Never waits. `choose` picks from the GPUs, which it gets with the best first."""
    own = Ledger()
    with contextlib.ExitStack() as unless_taken:
        unless_taken.callback(own.close)
        free = _free_memory(gpus)
        with own.choosing_lock():
            claims = {gpu: len(own.places(gpu.uuid)) for gpu in set(gpus)}
            gpu = choose(best_first(gpus, claims, free))
            own.hold(gpu.uuid, pid or os.getpid())
        unless_taken.pop_all()
    return Claim([gpu], own)


def _free_memory(gpus: Sequence[Device]) -> dict[Device, int]:
    with contextlib.closing(Meter()) as meter:
        return meter.free(set(gpus)) if len(set(gpus)) > 1 else {}


def claimed(gpus: Sequence[Device]) -> list[Device]:
    """Each of `gpus`, once for each claim on it."""
    with ledger.view() as claims:
        return [gpu for gpu in set(gpus) for _ in claims.places(gpu.uuid)]


def commands_places() -> dict[str, int]:
    """The claims that `threadctx claim` took for this program, by UUID."""
    pairs = (entry.partition("@") for entry in os.environ.get(SHARED_VARIABLE, "").split(","))
    return {uuid: int(place) % ledger.RANGE for uuid, _, place in pairs if place.isdecimal()}


def join(gpus: Sequence[Device], count: int) -> Claim | None:
    """Joins the command's claim, and so never waits for it. Its processes spread over its GPUs."""
    places = commands_places()
    if not any(gpu.uuid in places for gpu in gpus):
        return None
    own = Ledger()
    listed = [gpu for gpu in dict.fromkeys(gpus) if gpu.uuid in places]
    shared = [gpu for gpu in listed if own.share(gpu.uuid, places[gpu.uuid])]
    if len(shared) < count:
        own.close()
        return None
    names = {gpu: f"inside {gpu.uuid}@{places[gpu.uuid]}" for gpu in shared}
    with own.choosing_lock():
        chosen = sorted(shared, key=lambda gpu: len(own.places(names[gpu])))[:count]
        for gpu in chosen:
            own.hold(names[gpu], os.getpid())
    return Claim(chosen, own)
