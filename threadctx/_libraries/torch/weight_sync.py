"""Copies of the user's module on other GPUs, which follow its changes."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import torch

from threadctx._libraries.torch import eager
from threadctx._libraries.torch.device_module import DeviceModule
from threadctx._libraries.torch.guards import Guards
from threadctx._libraries.torch.snapshots import Snapshot


class WeightSync:
    """Nothing may run on any of the copies while they are added or refreshed."""

    def __init__(self, module: Any, home: Any) -> None:
        self._module, self._home = module, home
        self._pairs: dict[DeviceModule, list[tuple[Any, Any]]] = {}  # each weight, with its copy
        self._snapshot: Snapshot | None = None
        self._versions = Guards()
        self._weights: list[Any] = []

    def add(self, device: Any, *, for_replay: bool) -> DeviceModule:
        self.refresh()
        placed = DeviceModule(None, device, for_replay=for_replay)
        self._copy_module(placed)
        return placed

    def is_stale(self) -> bool:
        snapshot = self._snapshot
        return snapshot is None or bool(snapshot.first_change() or self._versions.first_change())

    def refresh(self) -> None:
        """If only values have changed, the copies stay where they are, and so do recordings."""
        snapshot, self._snapshot = self._snapshot, None  # in case this fails half-way
        has_new_structure = snapshot is None or snapshot.first_change()
        if snapshot is None or has_new_structure:
            snapshot = self._survey()
        self._versions = Guards()
        for weight in self._weights:
            if not weight.is_inference():
                self._versions.add_probe("a weight", partial(getattr, weight, "_version"))
        for placed, pairs in self._pairs.items():
            if has_new_structure:
                self._copy_module(placed)
                continue
            with eager.settings(None, placed.device, self._home):
                for weight, mirrored in pairs:
                    mirrored.copy_(weight)
        self._snapshot = snapshot

    def _survey(self) -> Snapshot:
        """From the CPU, as `to` would, it moves parameters and buffers. From a GPU, all tensors."""
        registered = {id(each) for each in (*self._module.parameters(), *self._module.buffers())}

        def is_weight(tensor: Any) -> bool:
            return tensor.device == self._home and (tensor.is_cuda or id(tensor) in registered)

        snapshot = Snapshot(self._module, {}, is_weight, for_replay=False)
        self._weights = list(filter(is_weight, snapshot.tensors))
        self._devices = [
            each for each in snapshot.devices if each.type == "cuda" and each == self._home
        ]
        return snapshot

    def _copy_module(self, placed: DeviceModule) -> None:
        placed.module, pairs = None, []
        placed.forget()
        if placed in self._pairs:
            self._pairs[placed] = []  # the old weights go first
        with eager.settings(None, placed.device, self._home):
            for weight in self._weights:
                mirrored = weight.detach().to(placed.device, copy=True)
                if isinstance(weight, torch.nn.Parameter):
                    mirrored = torch.nn.Parameter(mirrored, weight.requires_grad)
                pairs.append((weight, mirrored))
            # One copy for each weight, however many layers hold it, keeps tied weights tied.
            made = {id(weight): mirrored for weight, mirrored in pairs}
            made |= dict.fromkeys(map(id, self._devices), placed.device)
            module = copy.deepcopy(self._module, made)
            for layer in module.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    layer.flatten_parameters()
            if isinstance(module, torch.jit.ScriptModule):  # it copies itself, and ignores `made`
                module.to(placed.device)
                pairs = list(zip(self._module.state_dict().values(), module.state_dict().values()))
        placed.module, self._pairs[placed] = module, pairs
