"""Follows which row each value of a call belongs to, so as to show that none affects another."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from threadctx._libraries.torch.op_rules import rule_for
from threadctx._libraries.torch.ops import Block, Op, Source
from threadctx._libraries.torch.python_calls import here

_BY_POSITION = "treats a row by its position"


class Mixing(Exception):
    """Its text says what the op does."""


class RowProof:
    """A value that mixes rows is marked, and matters only if it reaches the result or Python."""

    def __init__(self, rows: int, block_of: Callable[[Any], Block]) -> None:
        self._rows, self._block_of = rows, block_of

    def place_of(self, tensor: Any) -> tuple[int, int]:
        """An axis and `inner`, such that its index n belongs to row `n // inner % rows`."""
        step, item = self._block_of(tensor).step, tensor.element_size()
        period = step * self._rows
        axes = [(n, stride * item) for n, stride in zip(tensor.shape, tensor.stride())]
        axes = [(n, stride if n > 1 and stride % period else 0) for n, stride in axes]
        reach = tensor.storage_offset() * item % period + sum((n - 1) * each for n, each in axes)
        for axis, (n, stride) in enumerate(axes):
            holds_all = stride and not step % stride and not n * stride % period
            if holds_all and reach - (n - 1) * stride < stride:  # the other axes stay in one row
                return axis, step // stride
        raise Mixing("takes some rows apart from the others")

    def has_rows_first(self, tensor: Any) -> bool:
        try:
            if self._block_of(tensor).step and tensor.numel():
                return self.place_of(tensor) == (0, 1) and len(tensor) == self._rows
            self._check_alike(tensor, 0, 1)
        except Mixing:
            return False
        return tuple(tensor.shape[:1]) == (self._rows,)

    def first_row(self, tensor: Any) -> Any:
        if not self._block_of(tensor).step or self._block_of(tensor).mixing:
            return tensor
        axis, inner = self.place_of(tensor)
        return tensor.unflatten(axis, (-1, self._rows, inner)).select(axis + 1, 0)

    def follow(self, op: Op) -> None:
        """After the op, whose results have their blocks."""
        blocks = [self._block_of(each) for each in op.given if each.numel()]
        mixing = next((block.mixing for block in blocks if block.mixing), None)
        if not mixing and any(block.step for block in blocks):
            try:
                return self._apply_rule(op)
            except Mixing as why:
                mixing = f"{op.name} {why}{here()}"
        for each in op.made if mixing else ():
            self._block_of(each).mixing = mixing
        return None

    def check_before_write(self, op: Op) -> None:
        """A tensor that is about to get rows has other values, which the write may hide."""
        if any(self._block_of(each).step for each in op.given):
            for each in op.written:
                if not (block := self._block_of(each)).step and not block.is_blank:
                    size = each.untyped_storage().nbytes() // each.element_size()
                    op.before[id(each)] = each.as_strided((size,), (1,), 0).clone()

    def _apply_rule(self, op: Op) -> None:
        if (rule := rule_for(op)) is None:
            raise Mixing("is not known to keep rows apart")
        labelled = [pair for pair in rule(op) if pair[0].numel()]
        places, shared = set(), []
        for each in op.given:
            # An operand counts once for each time that it is given, as in `x @ x`.
            uses = [labels for tensor, labels in labelled if tensor is each]
            if not each.numel() or not self._block_of(each).step:
                shared += [(each, labels) for labels in uses if id(each) not in op.before]
                continue
            axis, inner = self.place_of(each)
            places |= {(labels[axis], inner) for labels in uses}
            if len(uses) < sum(other is each for other in op.given):
                raise Mixing("works across rows")
        (label, inner), *others = places
        if others or label is None:
            raise Mixing("works across rows")
        for each, labels in shared:
            if label in labels and not self._block_of(each).is_blank:
                self._check_alike(each, list(labels).index(label), inner)
        for each in op.made:
            labels = next((list(labels) for tensor, labels in labelled if tensor is each), [])
            if label in labels:
                self._mark(each, labels.index(label), inner, op.before.get(id(each)))
            elif each.numel():
                self._block_of(each).mixing = f"a further result of {op.name} is used"

    def _mark(self, tensor: Any, axis: int, inner: int, before: Any) -> None:
        block = self._block_of(tensor)
        block.step = block.step or inner * tensor.stride(axis) * tensor.element_size()
        if not block.step or self.place_of(tensor) != (axis, inner):
            raise Mixing("puts rows in each other's places")
        if before is not None and not self._is_alike(before, 0, inner * tensor.stride(axis)):
            raise Mixing(_BY_POSITION)

    def _check_alike(self, tensor: Any, axis: int, inner: int) -> None:
        """A tensor that holds no rows, but lines up with them, must be the same for each."""
        if not tensor.dim() or tensor.shape[axis] == 1 or not tensor.stride(axis):
            return
        block = self._block_of(tensor)
        if block.outlives or not self._is_alike(tensor, axis, inner):
            raise Mixing(_BY_POSITION)
        # Weights that are all equal now, as fresh zeros are, show nothing.
        is_open = block.source is Source.WEIGHTS and block.is_picked and tensor.is_floating_point()
        if is_open and tensor.numel() and tensor.min() == tensor.max():
            raise Mixing(_BY_POSITION)

    def _is_alike(self, tensor: Any, axis: int, inner: int) -> bool:
        if tensor.shape[axis] % (self._rows * inner):
            return False
        rows = tensor.unflatten(axis, (-1, self._rows, inner))
        return bool(torch.equal(rows, rows.narrow(axis + 1, 0, 1).expand_as(rows)))
