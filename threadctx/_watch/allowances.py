"""Which GPUs a watch allows."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from threadctx._driver import cuda_api
from threadctx._driver.devices import devices, unknown_device
from threadctx._scope.targets import parse_many


class Allowance(NamedTuple):
    permits: Callable[[int, int], bool]  # takes a GPU's number, and time.monotonic_ns()
    objection: str  # completes "on cuda0, which ..."


def _was_asked_for(device: int, nanoseconds: int) -> bool:
    asked_at = cuda_api.asked_at.get(device)
    return asked_at is not None and asked_at <= nanoseconds


ASKED_FOR = Allowance(_was_asked_for, "the program had not asked threadctx for")


def of_targets(targets: object) -> Allowance:
    """Initialises nothing."""
    is_empty = isinstance(targets, (list, tuple, set, frozenset, range)) and not targets
    bindings = [] if is_empty else parse_many(targets)
    numbers = {number for binding in bindings if (number := binding.device) is not None}
    visible = devices() if numbers else []
    if numbers and max(numbers) >= len(visible):
        raise unknown_device(f"There is no GPU number {max(numbers)}")
    uuids, process = {visible[number].uuid for number in numbers}, os.getpid()

    def permits(device: int, nanoseconds: int) -> bool:
        # A forked worker is often given a CUDA_VISIBLE_DEVICES of its own.
        return device in numbers if os.getpid() == process else devices()[device].uuid in uuids

    return Allowance(permits, "the watch does not allow")
