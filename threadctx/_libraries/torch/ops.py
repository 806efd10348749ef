"""One op of a traced call, and what is known of the memory that it uses."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef


class Source(IntEnum):
    """The most changeable thing that some values come from."""

    CONSTANTS = 0
    WEIGHTS = 1
    ARGUMENTS = 2


class Block:
    """One storage, which all its views share.

    If it holds rows, the byte at offset n belongs to row `n // step % rows`. `mixing` says why some
    value in it depends on several, and `drawn` where a random one came from. It `is_blank` until an
    op writes to it, and `is_picked` if it comes from only a part of some weight.
    """

    def __init__(self, tensor: Any, source: Source, *, outlives: bool = False) -> None:
        self.source, self.outlives, self.step, self.is_blank = source, outlives, 0, False
        self.is_picked = False
        self.mixing: str | None = None
        self.drawn: str | None = None
        self._pin = StorageWeakRef(tensor.untyped_storage())  # so that no other takes its address


class Op:
    """`named` has the arguments, `given` the tensors among them, and `written` those it changes."""

    def __init__(
        self, function: Any, args: Any, kwargs: dict[str, Any], block_of: Callable[[Any], Block]
    ) -> None:
        self.function, self.block_of = function, block_of
        self.name, self.tags, names, defaults, writes, self.scalars = _describe(function)
        self.named = {**defaults, **dict(zip(names, args)), **kwargs}
        self.given = tensors_in(self.named.values())
        writes += ("running_mean", "running_var") * bool(self.named.get("training"))
        self.written = tensors_in(map(self.named.get, writes))
        self.made: list[Any] = []
        self.before: dict[int, Any] = {}  # what was in a written tensor's storage, by its id

    def __getitem__(self, name: str) -> Any:
        return self.named.get(name)

    def is_random(self) -> bool:
        """Attention and recurrent ops have the tag whether their dropout is on or not."""
        switches = self.named.keys() & {"dropout_p", "dropout", "train", "training"}
        is_on = all(self.named[name] not in (0, False) for name in switches)
        return "nondeterministic_seeded" in self.tags and is_on


@functools.cache
def _describe(function: Any) -> tuple[Any, ...]:
    name, arguments = function.overloadpacket.__name__, function._schema.arguments
    return (
        name.strip("_") if name.startswith("__") else name.removesuffix("_"),
        {tag.name for tag in function.tags},  # comparing the tags themselves is slow
        [each.name for each in arguments],
        {each.name: each.default_value for each in arguments},
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        [each.name for each in arguments if "int" not in str(each.type).lower()],
    )


def tensors_in(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def is_plain(tensor: Any) -> bool:
    is_ours = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    is_dense = is_ours and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and bool(torch._C._has_storage(tensor))


storage_of = torch._C._storage_id
