"""Notices changes to the values of weights, however PyTorch makes them."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from threadctx._libraries.torch.guards import Guards
from threadctx._libraries.torch.ops import is_plain, storage_of
from threadctx._locks import ForkSafeLock
from threadctx._patching.patches import patch, replace, undo

_watches: weakref.WeakSet[WeightWatch] = weakref.WeakSet()
_hooks: list[Any] = []  # the optimisers' one hook, once for each watch
_lock = ForkSafeLock()


class WeightWatch:
    """Most writes change a tensor's version. Those through `.data` and fused optimisers do not."""

    def __init__(self, weights: Iterable[Any] = ()) -> None:
        self._aliases: list[tuple[Any, int]] = []  # what `.data` has given, with its version
        self.reset(weights)
        with _lock:
            _watches.add(self)
            if not _hooks:
                _watch_data(self)
            _hooks.append(_hooks[0] if _hooks else register_optimizer_step_post_hook(_on_step))
        weakref.finalize(self, _release).atexit = False

    def reset(self, weights: Iterable[Any]) -> None:
        """Changes count from now."""
        weights, versions = list(filter(is_plain, weights)), Guards()
        for weight in weights:
            if not weight.is_inference():
                versions.add_probe("a weight", partial(getattr, weight, "_version"))
        with _lock:
            self._versions, self._storages, self._is_written = (
                versions,
                {*map(storage_of, weights)},
                False,
            )
            self._aliases = [(alias, alias._version) for alias, _ in self._aliases]

    def has_changed(self) -> bool:
        if self._aliases:
            self.note(None)
        return self._is_written or bool(self._versions.first_change())

    def covers(self, tensor: Any) -> bool:
        return is_plain(tensor) and storage_of(tensor) in self._storages

    def note(self, alias: Any) -> None:
        """It keeps an alias for as long as anything else does."""
        with _lock:
            self._is_written |= any(pair[0]._version != pair[1] for pair in self._aliases)
            self._aliases = [
                pair
                for pair in self._aliases
                if sys.getrefcount(pair[0]) > 2 or pair[0]._use_count() > 1
            ]
            if alias is not None and not alias.is_inference():
                self._aliases.append((alias, alias._version))

    def note_write(self) -> None:
        self._is_written = True


def _release() -> None:
    with _lock:
        hook = _hooks.pop()
        if not _hooks:
            hook.remove()
            undo("torch", "Tensor.data")


def _covering(tensors: list[Any]) -> list[WeightWatch]:
    with _lock:
        return [watch for watch in _watches if any(map(watch.covers, tensors))]


def _on_step(optimizer: Any, *_: object) -> None:
    for watch in _covering([each for group in optimizer.param_groups for each in group["params"]]):
        watch.note_write()


@patch("torch", "Tensor.data")
def _watch_data(holder: WeightWatch) -> None:
    """While a ModelPool has copies of a model or is in `updating()`, it hears of writes to that
    model's weights through `.data`, which PyTorch does not count.
    """
    plain = torch._C.TensorBase.data

    def get(tensor: Any) -> Any:
        alias = plain.__get__(tensor)
        for watch in _covering([tensor]):
            watch.note(alias)
        return alias

    def put(tensor: Any, value: Any) -> None:
        for watch in _covering([tensor]):
            watch.note_write()
        plain.__set__(tensor, value)

    replace(torch.Tensor, "data", property(get, put))
