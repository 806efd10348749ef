"""Runs a call that has more rows than a batch may."""

from __future__ import annotations

import traceback
from typing import Any

import torch

from threadctx._libraries.torch import eager
from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.device_module import DeviceModule
from threadctx._libraries.torch.proofs import NoTrial
from threadctx._libraries.torch.trees import Tree, rebuild


def run_large(placed: DeviceModule, call: TorchCall) -> Any:
    """In parts, once its rows are known to be independent, or once it has not fitted whole."""
    size, tensors = call.max_rows or placed.options.max_rows, call.tensors()
    if not placed.on_its_thread(_may_split, placed, call, size):
        call.layout.sightings += 2  # so that it is watched
        try:
            (result,), reason = placed.run_batch([call])
            placed.recordings.count(reason, 1)
            return result
        except torch.cuda.OutOfMemoryError as error:
            traceback.clear_frames(error.__traceback__)
            first = call.with_tensors([each[:1].clone() for each in tensors], call.length)
            placed.on_its_thread(placed.learn, first)
            if not placed.on_its_thread(_may_split, placed, call, size):
                raise
    trees, reasons = [], []
    for start in range(0, call.rows, size):
        part = call.with_tensors([each[start : start + size] for each in tensors], call.length)
        (result,), reason = placed.run_batch([part])
        trees.append(Tree(result, True))
        reasons.append(reason)
    placed.recordings.count(next(filter(None, reasons), None), 1)
    with eager.on_default_stream(placed.device, call.home):
        leaves = [torch.cat(each) for each in zip(*(tree.leaves for tree in trees))]
        (own,) = eager.hand_out([call], leaves, call.rows, must_copy=False)
    return rebuild(trees[0].spec, own)


def _may_split(placed: DeviceModule, call: TorchCall, size: int) -> bool:
    placed.learner.notice_changes()
    try:
        ready = placed.ready([call])
        return ready is not None and not ready[0].why_not_joined(call.length, size, 1)
    except NoTrial:
        return False
