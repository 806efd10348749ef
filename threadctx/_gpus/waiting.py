"""Waiting for GPUs that have room, and taking them all at once."""

from __future__ import annotations

import contextlib
import logging
import operator
import os
import time
from collections.abc import Callable, Sequence
from itertools import islice
from numbers import Real
from typing import Any

from threadctx._driver.devices import Device
from threadctx._errors import DeviceError
from threadctx._gpus import claiming, free_memory, health, holders
from threadctx._gpus.children import CPU
from threadctx._gpus.claiming import Claim
from threadctx._gpus.free_memory import Meter, describe_size
from threadctx._gpus.ledger import RANGE, Ledger, place_of

_QUIET_SECONDS = 2.0
_MIN_PAUSE, _MAX_PAUSE, _ROWS = 0.06, 3.0, 3  # each row of the line waits 4 times as long
_PERIOD_SECONDS = 4  # a reservation lapses within two of these, so a stopped job holds up nobody

_log = logging.getLogger("threadctx")


class Terms:
    """The options of `claim_gpu` and `borrow_gpu`, checked."""

    def __init__(
        self, per_gpu: Any = None, min_free_memory: Any = 0, timeout: Any = None, count: Any = 1
    ) -> None:
        if per_gpu is not None and not _is_count(per_gpu):
            raise ValueError(f"{per_gpu!r} cannot cap the claims on a GPU. Give 1 or more.")
        if not _is_count(count):
            raise ValueError(f"{count!r} is not a number of GPUs. Give 1 or more.")
        if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
            raise ValueError(f"{timeout!r} is not a timeout. Give seconds, 0 or more.")
        self.per_gpu = None if per_gpu is None else operator.index(per_gpu)
        self.count = operator.index(count)
        self.memory = 0 if min_free_memory is None else free_memory.parse_size(min_free_memory)
        self.timeout = None if timeout is None else float(timeout)

    def describe(self) -> str:
        needs = []
        if self.per_gpu:
            needs.append("no claim" if self.per_gpu == 1 else f"fewer than {self.per_gpu} claims")
        if self.memory:
            needs.append(f"{describe_size(self.memory)} free")
        wish = "a GPU" if self.count == 1 else f"{self.count} GPUs at once"
        return f"{wish} with {' and '.join(needs)}"

    def refuse_impossible(self, gpus: Sequence[Device]) -> None:
        if self.count > len(gpus):
            raise DeviceError(
                f"{self.count} GPUs can never be claimed from a list of {len(gpus)}. Ask for "
                "fewer, or list more."
            )
        sizes = sorted((gpu.total_memory for gpu in gpus if gpu != CPU), reverse=True)
        if self.timeout is None and CPU not in gpus and sizes[self.count - 1] < self.memory:
            which = "No GPU" if self.count == 1 else f"No {self.count} GPUs"
            raise DeviceError(
                f"{which} can ever have {describe_size(self.memory)} free: the largest has "
                f"{describe_size(sizes[0])} in all. Ask for less."
            )


def _is_count(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and value >= 1


def ticket_now() -> int:
    return int(time.monotonic() * 1000) % RANGE


class Waiter:
    """One request. `gives_context` tries a GPU that was chosen, if there was any choice.

    A loan has its `ticket` already, and waits behind those who asked earlier on the same terms.
    It is not kept off a GPU by the claim of its own process or command.
    """

    def __init__(
        self,
        gpus: Sequence[Device],
        terms: Terms,
        gives_context: Callable[[Device], bool],
        ticket: int | None = None,
    ) -> None:
        self._listed, self._gpus = gpus, list(dict.fromkeys(gpus))
        terms.refuse_impossible(self._gpus)
        self._terms, self._gives_context, self._is_loan = terms, gives_context, ticket is not None
        self._has_choice = len(self._gpus) > terms.count
        self._started, self._has_spoken = time.monotonic(), False
        self._ticket = ticket_now() if ticket is None else ticket
        uuids = sorted(gpu.uuid for gpu in self._gpus)
        self._line = f"waiting for {uuids} {terms.per_gpu} {terms.memory} {terms.count}"
        self._reserved: set[str] = set()
        self._meter = Meter()
        self._ledger = Ledger()  # for what it marks while it waits

    def close(self) -> None:
        self._ledger.close()
        self._meter.close()

    def attempt(self) -> Claim | None:
        while claim := self._take():
            with claim.closed_on_error():
                if not self._has_choice or all(map(self._gives_context, claim.gpus)):
                    return claim
            claim.close()
        return None

    def pause(self) -> float:
        """The seconds until the next attempt. Raises TimeoutError if there is to be none."""
        waited, timeout = time.monotonic() - self._started, self._terms.timeout
        if timeout is not None and waited >= timeout:
            raise TimeoutError(
                f"No GPU could be claimed within {timeout:g} s. {self._obstacles()} Wait longer, "
                "ask for less, or end a holder."
            )
        if waited > _QUIET_SECONDS and not self._has_spoken:
            _log.warning("Waiting for %s. %s", self._terms.describe(), self._obstacles())
            self._has_spoken = True
        if self._terms.count > 1 or self._is_loan:
            self._reserve()
        # The earliest waiters look often and the rest seldom, so that many waiters cost little.
        self._ledger.mark(self._line, self._ticket)
        row = len(self._gpus)
        ahead = len(list(islice(self._ledger.marks(self._line, self._ticket), _ROWS * row)))
        pause = min(0.01 + waited / 4, _MIN_PAUSE * 4 ** (ahead // row), _MAX_PAUSE)
        return pause if timeout is None else min(pause, timeout - waited)

    def _take(self) -> Claim | None:
        count, memory = self._terms.count, self._terms.memory
        if len(gpus := list(filter(self._is_open, self._healthy()))) < count:
            return None  # checked first, to keep waiters off the lock
        free = self._free(gpus) or (free_memory.for_ties(gpus) if len(gpus) > count else {})
        if len(gpus := [gpu for gpu in gpus if self._fits(gpu, free)]) < count:
            return None
        with Claim().closed_on_error() as claim, claim.choosing_lock():
            claims = {gpu: self._count_claims(gpu) for gpu in gpus}
            ranked = claiming.best_first([gpu for gpu in self._listed if gpu in gpus], claims, free)
            fitting = (gpu for gpu in ranked if self._is_open(gpu) and self._fits(gpu, free))
            for gpu in islice(fitting, count):
                claim.gpus[gpu] = claim.hold(gpu.uuid, os.getpid(), is_loan=self._is_loan)
                if memory:
                    free_memory.promise(claim, gpu, claim.gpus[gpu], memory)
            # It counts again, since two may have chosen at once if the lock timed out.
            if sum(self._has_room(gpu, beside=1) for gpu in claim.gpus) == count:
                return claim
            claim.close()
        return None

    def _healthy(self) -> list[Device]:
        healthy = [
            gpu for gpu in self._gpus if not (self._has_choice and health.wait_for(gpu.index))
        ]
        if len(healthy) < self._terms.count:
            raise health.all_failing(gpu.index for gpu in self._gpus)
        return healthy

    def _own_places(self, gpu: Device) -> set[int | None]:
        if not self._is_loan:
            return set()
        return {place_of(os.getpid()), claiming.commands_places().get(gpu.uuid)}

    def _count_claims(self, gpu: Device) -> int:
        ours = self._own_places(gpu)
        return sum(place not in ours for place in self._ledger.places(gpu.uuid))

    def _has_room(self, gpu: Device, beside: int = 0) -> bool:
        cap = self._terms.per_gpu
        return cap is None or self._count_claims(gpu) - beside < cap

    def _is_open(self, gpu: Device) -> bool:
        can_wait = self._terms.per_gpu is not None or self._terms.memory > 0
        return self._has_room(gpu) and not (
            can_wait and (self._is_reserved(gpu) or self._has_earlier_borrower(gpu))
        )

    def _free(self, gpus: list[Device]) -> dict[Device, int]:
        return self._meter.free(gpus) if self._terms.memory else {}

    def _fits(self, gpu: Device, free: dict[Device, int]) -> bool:
        wanted = self._terms.memory
        if not wanted or gpu not in free:
            return True
        return free[gpu] >= wanted and free[gpu] - self._meter.promised(self._ledger, gpu) >= wanted

    def _is_reserved(self, gpu: Device) -> bool:
        """By a job that wants several GPUs and has waited longer, so that it is not starved."""
        return self._is_marked(f"{gpu.uuid} is reserved")

    def _has_earlier_borrower(self, gpu: Device) -> bool:
        return self._is_loan and self._is_marked(self._reservation(gpu))

    def _is_marked(self, name: str) -> bool:
        return any(any(self._ledger.marks(_in_period(name, ago), self._ticket)) for ago in (0, 1))

    def _reservation(self, gpu: Device) -> str:
        """Loans share one only if each could take the GPU whenever the other could."""
        if not self._is_loan:
            return f"{gpu.uuid} is reserved"
        ignored = sorted(self._own_places(gpu).intersection(self._ledger.places(gpu.uuid)), key=str)
        return f"{gpu.uuid} is awaited with {self._terms.per_gpu} {self._terms.memory} {ignored}"

    def _reserve(self) -> None:
        """Not while it waits for memory that no claim will give back."""
        gpus = self._healthy()
        free = self._free(gpus)
        hopeful = [gpu for gpu in gpus if self._fits(gpu, free) or self._count_claims(gpu)]
        hopeful = hopeful if len(hopeful) >= self._terms.count else []
        names = {_in_period(self._reservation(gpu), 0) for gpu in hopeful}
        for name in names - self._reserved:
            self._ledger.mark(name, self._ticket)
        for name in self._reserved - names:
            self._ledger.unmark(name)
        self._reserved = names

    def _obstacles(self) -> str:
        free, sentences = self._free(self._gpus), []
        for gpu in self._gpus:
            names = ", ".join(map(holders.describe, holders.on(self._ledger, gpu.uuid)))
            text = f"is held by {names}" if names else "has no claim"
            if gpu in free:
                has, needs = map(describe_size, (free[gpu], self._terms.memory))
                text += f", and has {has} free of the {needs} wanted"
                if promised := self._meter.promised(self._ledger, gpu):
                    text += f", with {describe_size(promised)} promised to jobs that are starting"
            if self._is_reserved(gpu):
                text += ", and is kept for a job that waits for several"
            if self._has_earlier_borrower(gpu):
                text += ", and has an earlier borrower waiting"
            if gpu.index in health.failures:
                text += ", and is set aside"
            sentences.append(f"{'cpu' if gpu == CPU else f'cuda{gpu.index} ({gpu.uuid})'} {text}.")
        return " ".join(sentences)


def _in_period(name: str, periods_ago: int) -> str:
    return f"{name} in period {int(time.monotonic()) // _PERIOD_SECONDS - periods_ago}"


def wait_for(
    gpus: Sequence[Device], terms: Terms, gives_context: Callable[[Device], bool]
) -> Claim:
    if joined := claiming.join(gpus, terms.count):
        return joined
    with contextlib.closing(Waiter(gpus, terms, gives_context)) as waiter:
        while (claim := waiter.attempt()) is None:
            time.sleep(waiter.pause())
        return claim
