"""Joins calls, runs the module, and splits its result, with PyTorch's own ops."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any

import torch
from torch.utils._device import DeviceContext

from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.replaying import cut
from threadctx._libraries.torch.trees import Tree, rebuild
from threadctx._patching.patches import patch, wrap
from threadctx._scope.scope import gpu_context

_general = threading.local()


@contextmanager
def on_default_stream(device: Any, *others: Any) -> Iterator[None]:
    """With no gradients, and the default stream on each device.

    Only recordings run on other streams, so the driver orders all that PyTorch allocates and frees.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(gpu_context(device.index))  # PyTorch's own scope binds no context
        for each in {*others, device}:
            if each and each.type == "cuda" and torch._C._cuda_getCurrentRawStream(each.index):
                stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(each)))
        if torch.is_inference_mode_enabled():  # other threads could not write to what it makes
            stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        yield


@contextmanager
def as_its_caller(call: TorchCall, device: Any) -> Iterator[None]:
    """With what the caller had set: autocast, the default device, modes and variables."""
    (autocast, default, *variables), modes = call.settings, list(call.modes or ())
    if default is not None:
        modes.insert(0, DeviceContext(device if default.type == device.type else default))
    with ExitStack() as stack:
        # Autograd's own threads would allocate outside a recording, and run unwatched.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if autocast is not None or torch.is_autocast_enabled(device.type):
            # Its cache would keep casts of old weights, and hide them from a recording.
            stack.enter_context(torch.autocast(device.type, autocast, autocast is not None, False))
        for mode in modes:  # entering one would also set globals that other threads read
            torch._C._push_on_torch_function_stack(mode)
            stack.callback(torch._C._pop_torch_function_stack)
        for variable, value in variables:
            if value:
                stack.callback(variable.reset, variable.set(value[0]))
        for local, values in call.locals or ():
            stack.callback(_refill, vars(local), vars(local).copy())
            _refill(vars(local), values)
        yield


def _refill(table: MutableMapping[Any, Any], values: dict[Any, Any]) -> None:
    for key in table.keys() - values.keys():
        del table[key]
    for key, value in values.items():
        table[key] = value


def forward(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A reason names no line further out than this."""
    return function(*args, **kwargs)


def forward_as_recorded(function: Callable[..., Any], call: TorchCall, inputs: list[Any]) -> Any:
    """Transformers then takes no shortcut that depends on the values in a mask."""
    _general.is_on = True
    try:
        return forward(function, *rebuild(call.spec, inputs))
    finally:
        _general.is_on = False


def prepare_transformers() -> None:
    if hasattr(home := sys.modules.get("transformers.utils.import_utils"), "is_tracing"):
        _take_no_shortcuts(home)


@patch("transformers", "is_cuda_stream_capturing")
def _take_no_shortcuts(home: Any) -> None:
    """While a ModelPool runs a batch, Transformers does not read the mask to look for a shortcut,
    just as when it is being recorded. That would take values of several callers to Python.
    """

    def is_capturing(plain: Callable[[], bool]) -> bool:
        is_ours = not torch.compiler.is_dynamo_compiling() and getattr(_general, "is_on", False)
        return is_ours or plain()

    wrap(home, "is_cuda_stream_capturing", is_capturing)


def call_alone(run: Callable[[Any, Any, list[Any]], Any], call: TorchCall, device: Any) -> Any:
    """Calls `run(args, kwargs, tensors)`, with the caller's own objects if nothing has to move."""
    given, stays = call.tensors(), call.is_mixed  # the lengths of sequences belong on the CPU
    moved = [each if stays and each.is_cpu else each.to(device) for each in given]
    if call.args is not None and all(one is other for one, other in zip(given, moved)):
        result = run(call.args, call.kwargs, given)
    else:
        args, kwargs = copies = rebuild(call.spec, moved)
        versions = [0 if each.is_inference() else each._version for each in moved]
        result = run(args, kwargs, moved)
        if call.args is not None:
            _hand_back_changes(call, copies, dict(zip(map(id, moved), given)))
        for own, copy, version in zip(given, moved, versions):
            if own is not copy and copy._version != version:
                own.copy_(copy)
    if call.home in (None, device) and call.stream is None and not call.is_item:
        return result
    tree = Tree(result, True)
    return rebuild(tree.spec, hand_out([call], tree.leaves, call.rows, must_copy=False)[0])


def _hand_back_changes(call: TorchCall, copies: Any, originals: dict[int, Any]) -> None:
    def merged(old: Any, new: Any) -> Any:
        """What the caller is to have in place of `old`, which is changed in place if it can be."""
        if type(old) is not type(new) or isinstance(new, torch.Tensor):
            tree = Tree(new, False)
            return rebuild(tree.spec, [originals.get(id(t), t).to(call.home) for t in tree.leaves])
        if old is new:
            return old
        if isinstance(old, MutableMapping):
            _refill(old, {key: merged(old.get(key), value) for key, value in new.items()})
        elif isinstance(old, (list, tuple)):
            parts = [merged(*pair) for pair in zip_longest(old, new)][: len(new)]
            if isinstance(old, list):
                old[:] = parts
            elif len(parts) != len(old) or any(a is not b for a, b in zip(old, parts)):
                return merged(None, new)
        elif hasattr(old, "__dataclass_fields__"):
            merged(vars(old), vars(new))
        else:
            return new
        return old

    after = Tree(copies, False)
    if list(map(id, after.leaves)) != list(originals) or after.spec != call.spec:
        merged((call.args, call.kwargs), copies)


def join(calls: Sequence[TorchCall], size: int, length: int, device: Any) -> list[Any]:
    """Their tensors on `device`, padded to `length`. Spare rows repeat the first."""
    joined, missing = [], size - sum(call.rows for call in calls)
    for parts, value in zip_longest(zip(*(c.tensors() for c in calls)), calls[0].layout.pads):
        if value is not None:
            parts = tuple(_padded(part, length, value) for part in parts)
        is_whole = len(parts) == 1 and not missing
        whole = parts[0] if is_whole else torch.cat([*parts, *[parts[0][:1]] * missing])
        joined.append(whole.to(device).contiguous())
    return joined


def _padded(tensor: Any, length: int, value: Any) -> Any:
    widths = [0, 0] * (tensor.dim() - 2) + [0, length - tensor.shape[1]]
    return torch.constant_pad_nd(tensor, widths, value) if widths[-1] else tensor


def split(calls: Sequence[TorchCall], size: int, result: Any, cuts: Any) -> list[Any]:
    tree = Tree(result, True)
    parts = hand_out(calls, tree.leaves, size, must_copy=False)
    if cuts:
        parts = [[cut(*pair, call) for pair in zip(own, cuts)] for call, own in zip(calls, parts)]
    return [rebuild(tree.spec, own) for own in parts]


def hand_out(
    calls: Sequence[TorchCall], leaves: list[Any], size: int, *, must_copy: bool
) -> list[list[Any]]:
    """Each call's rows of the tensors, in memory of its own."""
    home, start, parts = calls[0].home, 0, []
    if calls[0].rows == size:
        parts = [[leaf.to(home, copy=must_copy) for leaf in leaves]]
    else:
        leaves = [leaf.to(home) for leaf in leaves]
        for call in calls:
            parts.append([leaf[start : start + call.rows].clone() for leaf in leaves])
            start += call.rows
    for call, own in zip(calls, parts):
        if call.is_item:
            own[:] = [leaf[0] if leaf.shape[:1] == (1,) else leaf for leaf in own]
        if call.stream is not None:
            call.stream.wait_stream(torch.cuda.default_stream(home))
            for leaf in own:
                leaf.record_stream(call.stream)
    return parts
