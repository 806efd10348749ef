"""Copies of the user's module on other GPUs, which follow its changes."""

from __future__ import annotations

import copy
import types
from contextlib import suppress
from typing import Any

import torch

from threadctx._libraries.torch import eager
from threadctx._libraries.torch.snapshots import Snapshot, forward_code
from threadctx._libraries.torch.weight_watch import WeightWatch


class NotCopied(Exception):
    """Its text is the reason."""


class WeightSync:
    """Nothing may run on any of the copies while they are made or refreshed."""

    def __init__(self, module: Any, home: Any) -> None:
        self._module, self._home, self._watch = module, home, WeightWatch()
        self._pairs: dict[Any, list[tuple[Any, Any]]] = {}  # by device: each weight, with its copy
        self._snapshot: Snapshot | None = None

    def is_stale(self) -> bool:
        snapshot = self._snapshot
        return not snapshot or bool(snapshot.guards.first_change()) or self._watch.has_changed()

    def refresh(self) -> bool:
        """If only values have changed, the copies stay where they are, and so do recordings.

        Otherwise it returns False, and each has to be made again.
        """
        snapshot, self._snapshot = self._snapshot, None  # in case this fails half-way
        if snapshot is None or snapshot.guards.first_change():
            self._pairs, is_kept, snapshot = {}, False, self._survey()
        else:
            is_kept = True
        self._watch.reset(self._weights)
        for device, pairs in self._pairs.items():
            with eager.on_default_stream(device, self._home):
                for weight, mirrored in pairs:
                    mirrored.copy_(weight)
        self._snapshot = snapshot
        return is_kept

    def _survey(self) -> Snapshot:
        """From the CPU, as `to` would, it moves parameters and buffers. From a GPU, all tensors."""
        registered = {id(each) for each in (*self._module.parameters(), *self._module.buffers())}

        def is_weight(tensor: Any) -> bool:
            return tensor.device == self._home and (tensor.is_cuda or id(tensor) in registered)

        snapshot = Snapshot(self._module, {}, is_weight)
        self._weights, self._parts = list(filter(is_weight, snapshot.tensors)), snapshot
        return snapshot

    def copy_to(self, device: Any) -> Any:
        with eager.on_default_stream(device, self._home):
            pairs = [(weight, _moved(weight, device)) for weight in self._weights]
            try:
                module = self._deep_copy(pairs, device)
            except (TypeError, RuntimeError, copy.Error) as error:
                raise NotCopied(f"it cannot be copied ({error!s:.120})") from None
            for layer in module.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    layer.flatten_parameters()
            for part in _scripts_in(module):  # it copies itself, with new weights on the old device
                part.to(device)
            for ours, theirs in zip(_scripts_in(self._module), _scripts_in(module)):
                pairs += zip(ours.state_dict().values(), theirs.state_dict().values())
        reached = Snapshot(module, forward_code(module), lambda tensor: True).tensors
        if {*map(id, reached)} & {*map(id, self._weights)}:
            raise NotCopied("its code reaches its weights through a global")
        self._pairs[device] = pairs
        return module

    def _deep_copy(self, pairs: list[tuple[Any, Any]], device: Any) -> Any:
        """One copy for each weight, however many layers hold it, keeps tied weights tied."""
        made = {id(weight): mirrored for weight, mirrored in pairs}
        made |= {id(each): device for each in self._parts.devices if each == self._home != _CPU}
        made |= {id(each): each for each in self._parts.opaque}  # such as locks, which it shares
        layers = {*map(id, self._module.modules()), *map(id, self._weights)}
        closures = [each for each in self._parts.functions if _holds(each, layers, set())]
        cells = dict[int, tuple[Any, Any]]()
        for function in closures:
            made[id(function)] = _with_new_cells(function, layers, cells)
        module = copy.deepcopy(self._module, made)
        for old, new in cells.values():
            new.cell_contents = copy.deepcopy(old.cell_contents, made)
        for weight, mirrored in pairs:
            vars(mirrored).update(copy.deepcopy(vars(weight), made))
        return module


_CPU = torch.device("cpu")


def _moved(weight: Any, device: Any) -> Any:
    moved = weight.detach().to(device, copy=True)
    is_parameter = isinstance(weight, torch.nn.Parameter)
    return torch.nn.Parameter(moved, weight.requires_grad) if is_parameter else moved


def _scripts_in(module: Any) -> list[Any]:
    return [each for each in module.modules() if isinstance(each, torch.jit.ScriptModule)]


def _holds(value: Any, layers: set[int], seen: set[int]) -> bool:
    """Whether it is part of the model, or a function or cell that holds one."""
    if id(value) in layers or id(value) in seen:
        return id(value) in layers
    seen.add(id(value))
    parts: Any = value if type(value) in (list, tuple) else [getattr(value, "__self__", None)]
    if type(value) is types.FunctionType:
        parts = [*(value.__closure__ or ()), value.__defaults__]
    elif type(value) is types.CellType:
        with suppress(ValueError):
            parts = [value.cell_contents]
    elif not isinstance(value, (list, tuple, types.MethodType)):
        return False
    return any(_holds(part, layers, seen) for part in parts)


def _with_new_cells(function: Any, layers: set[int], cells: dict[int, tuple[Any, Any]]) -> Any:
    """deepcopy keeps a function as it is, so a lambda would go on using the original layers."""
    closure = tuple(
        cells.setdefault(id(cell), (cell, types.CellType()))[1]
        if _holds(cell, layers, set())
        else cell
        for cell in function.__closure__ or ()
    )
    new = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, closure
    )
    new.__kwdefaults__ = function.__kwdefaults__
    vars(new).update(vars(function))
    return new
