"""Joins calls, runs the module, and splits its result, with PyTorch's own ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.trees import Tree, rebuild
from threadctx._scope.scope import gpu_context
from threadctx._serving.backend import NotJoined

NO_ROWS = "it does not return a row for each input"
_ROUNDING = {"cpu": 1e-4, "cuda": 2.5e-3}  # of the largest value; a GPU may use TF32


@contextmanager
def settings(autocast: Any, device: Any, *others: Any) -> Iterator[None]:
    """No gradients, the caller's autocast, and the default stream on each device.

    Only recordings run on other streams, so the driver orders all that PyTorch allocates and frees.
    """
    with ExitStack() as stack:
        for each in {*others, device}:
            if each and each.type == "cuda" and torch._C._cuda_getCurrentRawStream(each.index):
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(each)))
        if device.type == "cuda":
            stack.enter_context(gpu_context(device.index))  # PyTorch's own scope binds no context
        if torch.is_inference_mode_enabled():  # other threads could not write to what it makes
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if autocast is not None or torch.is_autocast_enabled(device.type):
            # Its cache would keep casts of old weights, and hide them from a recording.
            stack.enter_context(torch.autocast(device.type, autocast, autocast is not None, False))
        yield


def join(calls: Sequence[TorchCall], size: int, device: Any) -> list[Any]:
    """Their tensors on `device`, with `size` rows. Padding repeats the first."""
    first = calls[0]
    if len(calls) == 1:
        stays = first.is_mixed  # such as the lengths of sequences, which belong on the CPU
        return [leaf if stays and leaf.is_cpu else leaf.to(device) for leaf in first.leaves]
    missing = size - sum(call.rows for call in calls)
    return [
        torch.cat([*(call.leaves[at] for call in calls), *[leaf[:1]] * missing]).to(device)
        for at, leaf in enumerate(first.leaves)
    ]


def forward(module: Any, call: TorchCall, inputs: list[Any]) -> Any:
    args, kwargs = rebuild(call.spec, inputs)
    return module(*args, **kwargs)


def has_rows(leaves: Iterable[Any], size: int) -> bool:
    return all(leaf.shape[:1] == (size,) for leaf in leaves)


def split(calls: Sequence[TorchCall], size: int, result: Any, device: Any) -> list[Any]:
    """For a result that nothing will overwrite."""
    call = calls[0]
    if len(calls) == 1 and call.home in (None, device) and call.stream is None:
        return [result]
    tree = Tree(result, True)
    if len(calls) > 1 and tree.oddity:
        raise NotJoined(f"it returns a {tree.oddity}")
    if len(calls) > 1 and not (tree.leaves and has_rows(tree.leaves, size)):
        raise NotJoined(NO_ROWS)
    return hand_out(calls, tree.spec, tree.leaves, must_copy=False)


def hand_out(
    calls: Sequence[TorchCall], spec: Any, leaves: list[Any], *, must_copy: bool
) -> list[Any]:
    home, start = calls[0].home, 0
    if len(calls) == 1:
        parts = [[leaf.to(home, copy=must_copy) for leaf in leaves]]
    else:
        parts, leaves = [], [leaf.to(home) for leaf in leaves]
        for call in calls:
            parts.append([leaf[start : start + call.rows].clone() for leaf in leaves])
            start += call.rows
    for call, own in zip(calls, parts):
        if call.stream is not None:
            call.stream.wait_stream(torch.cuda.default_stream(home))
            for leaf in own:
                leaf.record_stream(call.stream)
    return [rebuild(spec, own) for own in parts]


def agree(one: Any, other: Any, coarsest: float, device_type: str, *, same_kernels: bool) -> bool:
    """`coarsest` is the step of the least exact dtype that the computation used."""
    left, right = Tree(one, True), Tree(other, True)
    if left.spec != right.spec:
        return False
    for a, b in zip(left.leaves, right.leaves):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if not a.is_floating_point() or not a.numel():
            if not torch.equal(a, b):
                return False
            continue
        step = max(coarsest, torch.finfo(a.dtype).eps)
        share = max(2 * step, 2e-5) if same_kernels else max(16 * step, _ROUNDING[device_type])
        a, b = a.float(), b.float()
        slack = share * a.nan_to_num(0, 0, 0).abs().max().item()
        if not torch.allclose(a, b, rtol=0, atol=slack, equal_nan=True):
            return False
    return True
