"""Prepares every length and size that calls like an example can have."""

from __future__ import annotations

import sys

from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.device_module import DeviceModule
from threadctx._libraries.torch.proofs import KnownLayout, NoTrial
from threadctx._libraries.torch.trees import rebuild
from threadctx._serving.backend import largest_first
from threadctx._serving.replay.policy import Purpose

_MAX_ROUNDS = 4


def warm_up(placed: DeviceModule, call: TorchCall) -> None:
    """With `pad`, at every length up to the call's."""
    for _ in range(_MAX_ROUNDS):  # the compiler changes a model, which undoes what was learnt
        known = placed.on_its_thread(placed.learn, call)
        if placed.lacks_variables(call):
            call = placed.options.describer.describe(*rebuild(call.spec, call.tensors()))
            continue
        if known is None or placed.options.not_replayed:
            break
        placed.on_its_thread(_want_all, placed, known, call)
        while placed.recordings.has_work():
            placed.on_its_thread(placed.prepare_one)
        if not known.skip_reason:
            return
    for length, size in _shapes_for(placed, call) if known and call.key is not None else ():
        if known and size > call.rows and placed.options.not_replayed:
            placed.on_its_thread(_try_size, known, length, size, call.rows)


def _want_all(placed: DeviceModule, known: KnownLayout, call: TorchCall) -> None:
    """In one go, so that they are prepared in this order. Few large batches run at once."""
    for length, size in _shapes_for(placed, call):
        copies = placed.options.max_rows // (2 * size) if size > call.rows else sys.maxsize
        copies = min(copies, 2 if size <= 2 else 1) if length else copies
        placed.recordings.want((known, length, size), {call.rows}, copies, Purpose.WARM_UP)


def _try_size(known: KnownLayout, length: int, size: int, rows: int) -> None:
    try:
        if not known.skip_reason and not known.why_not_joined(length, size, rows) and length:
            known.cuts_for(length)
    except (NoTrial, RuntimeError, ValueError):
        pass  # a call of that shape will meet it too


def _shapes_for(placed: DeviceModule, call: TorchCall) -> list[tuple[int, int]]:
    describer, shapes = placed.options.describer, []
    buckets = {describer.bucket_for(n) for n in range(1, call.length + 1)} or {0}
    call.layout.shortest = min(buckets)
    for bucket in largest_first(buckets):
        most = describer.max_rows_for(call.layout, bucket) if bucket else placed.options.max_rows
        counts = range(1, max(most // call.rows, 1) + 1) if call.key is not None else [1]
        sizes = {min(placed.size_for([call] * count), max(most, call.rows)) for count in counts}
        shapes += [(min(bucket, call.length), size) for size in largest_first(sizes)]
    return shapes
