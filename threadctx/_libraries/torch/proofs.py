"""What trials have shown of one layout: at which sizes it may be joined, and to which lengths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.eager import join
from threadctx._libraries.torch.tracing import Tracer
from threadctx._libraries.torch.trees import Tree
from threadctx._serving.backend import NO_ROW

NOT_WATCHED = "the model was still being traced"

_ROUNDING = {"cpu": 1e-4, "cuda": 2.5e-3}  # a GPU may use TF32
_EXAMPLE_ROWS, _MAX_COMPARED = 2, 512
_MAX_BACKOFF = 1024


class NoTrial(Exception):
    """The call does more than compute. Its text says what."""


class Proof:
    """One trial. `witness` has a part of its first row's values, for what ops cannot show."""

    def __init__(self, tracer: Tracer, result: Any, rows: int, step: float) -> None:
        tree = Tree(result, True)
        self.signature, self.read, self.largest = tracer.signature, tracer.read, tracer.largest
        self.spec, self.step = tree.spec, step
        self.mixing, self.not_recordable = tracer.mixing, tracer.not_recordable
        if tree.oddity:
            self.mixing = self.not_recordable = f"it returns a {tree.oddity}"
            tree = Tree(None, True)
        self.outputs = [(leaf.dtype, *leaf.shape) for leaf in tree.leaves]
        has_rows = tracer.rows.has_rows_first if tracer.rows else lambda t: t.shape[:1] == (rows,)
        if not self.mixing and not (tree.leaves and all(map(has_rows, tree.leaves))):
            self.mixing = NO_ROW
        kept = [leaf[:1] if leaf.dim() and rows > 1 else leaf for leaf in tree.leaves]
        if tracer.ranked is not None and not all(leaf.is_floating_point() for leaf in kept):
            # Rounding may reorder near ties, so an order is judged by what was sorted.
            kept = [*(leaf for leaf in kept if leaf.is_floating_point()), tracer.ranked.squeeze()]
        self.witness = [_corner(each, [_MAX_COMPARED] * each.dim()).cpu().clone() for each in kept]

    def has_values_of(self, other: Proof, steps: int, device: Any) -> bool:
        """`other` may be shorter."""
        step = steps * max(self.step, other.step)
        return len(self.witness) == len(other.witness) and all(
            a.dim() == b.dim() and agree(_corner(a, b.shape), b, step, device)
            for a, b in zip(self.witness, other.witness)
        )


def _corner(tensor: Any, shape: Any) -> Any:
    return tensor[tuple(map(slice, shape))]


def agree(one: Any, other: Any, step: float, device: Any) -> bool:
    """Whether they differ by no more than rounding. Equal values set no scale, however large."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    differs = (one != other) & ((one == one) | (other == other))  # two NaNs are alike
    if not (count := int(differs.sum())) or not one.is_floating_point():
        return not count
    found, right = one[differs].double(), other[differs].double()
    usual = max(other.float().abs().nan_to_num(0, 0).median(), torch.finfo(one.dtype).tiny)
    scale = max(right.norm(), usual * count**0.5)
    return bool((found - right).norm() <= max(step, _ROUNDING[device.type]) * scale)


class KnownLayout:
    """Until a real call has been seen to do nothing but compute, `skip_reason` says why not.

    Only then is the module given trials, on that call's rows. `try_call(call)` makes one.
    """

    def __init__(self, try_call: Callable[[TorchCall], Proof], device: Any) -> None:
        self._try_call, self._device = try_call, device
        self.skip_reason: str | None = NOT_WATCHED
        self.calls_until_watch = self._backoff = 0
        self.example: Any = None
        self.forget()

    def forget(self) -> None:
        """Something that the model reads has changed."""
        if self.skip_reason is None:
            self.refuse(NOT_WATCHED)
        self.longest = 0
        self._proofs: dict[tuple[int, int], Proof] = {}
        self.refusals: dict[tuple[int, int, int], str | None] = {}  # by length, size and rows
        self.cuts: dict[int, list[tuple[int, ...]] | None] = {}  # by length

    def refuse(self, reason: str) -> None:
        """It may only have filled a cache or logged once, so it is watched again, ever later."""
        self.skip_reason, self.calls_until_watch = reason, self._backoff // 4
        self._backoff = min(2 * self._backoff + 1, 4 * _MAX_BACKOFF)

    def take_example(self, call: TorchCall) -> None:
        rows = slice(None if call.key is None else _EXAMPLE_ROWS)
        tensors = [
            (t[rows] if t.dim() else t).detach().to("cpu", copy=True) for t in call.tensors()
        ]
        self.example, self.longest = call.with_tensors(tensors, call.length), call.length

    def example_at(self, length: int, size: int, sign: int = 1) -> TorchCall:
        example, tensors = self.example, []
        for at, each in enumerate(example.tensors()):
            if example.length and example.layout.pads[at] is not None:
                each = each[:, :length] * sign if each.is_floating_point() else each[:, :length]
            if example.key is not None:
                each = each[torch.arange(size, device="cpu") % len(each)]
            tensors.append(each.to(example.home, copy=True).contiguous())
        return example.with_tensors(tensors, length)  # type: ignore[no-any-return]

    def proof(self, length: int, size: int, *, anew: bool = False) -> Proof:
        if anew or (length, size) not in self._proofs:
            proof = self._try_call(self.example_at(length, size))
            self._proofs[length, size] = proof
        return self._proofs[length, size]

    def why_not_joined(self, length: int, size: int, rows: int) -> str | None:
        """Why a call of `rows` rows might get another answer in a batch of `size`, or None."""
        if (length, size, rows) not in self.refusals:
            reason = self.proof(length, size).mixing or self._compare_sizes(length, size, rows)
            self.refusals[length, size, rows] = reason
        return self.refusals[length, size, rows]

    def _compare_sizes(self, length: int, size: int, rows: int) -> str | None:
        for anew in (False, True):  # the weights may have changed between two trials
            joined, alone = (self.proof(length, each, anew=anew) for each in (size, rows))
            forms = [[(dtype, *shape[1:]) for dtype, *shape in p.outputs] for p in (joined, alone)]
            if alone.mixing or joined.spec != alone.spec or forms[0] != forms[1]:
                return "the shape of its result depends on the number of rows"
            if joined.signature == alone.signature and joined.has_values_of(alone, 8, self._device):
                return None
        return "its answer depends on the number of rows"

    def cuts_for(self, length: int) -> list[tuple[int, ...]] | None:
        """The axes of each output that have this length, or None if calls must not be padded."""
        if length not in self.cuts:
            found, example = [], self.example
            has_floats = any(each.is_floating_point() for each in example.tensors())
            for short in {min(max(length // 4, 1), 8), length * 3 // 4} - {0, length}:
                for sign in (1, -1)[: 1 + has_floats]:  # or a maximum might not meet the padding
                    found += self._compare_lengths(length, short, sign)
            self.cuts[length] = found[0] if found and found.count(found[0]) == len(found) else None
            if self.cuts[length] is None and found:
                example.layout.padding_reason = (
                    "padding changes its answer, as it does with no mask"
                )
        return self.cuts[length]

    def _compare_lengths(self, length: int, short: int, sign: int) -> list[Any]:
        """The cuts or None, in a list that is empty if the model takes nothing so short."""
        call = self.example_at(short, 1, sign)
        for anew in (sign < 0, True):
            try:
                alone = self._try_call(call) if anew else self.proof(short, 1)
            except (RuntimeError, ValueError, IndexError):
                return []
            try:
                padded = self._try_call(call.with_tensors(join([call], 1, length, "cpu"), length))
            except (RuntimeError, ValueError, IndexError):
                break
            pairs = [list(zip(*pair)) for pair in zip(padded.outputs, alone.outputs)]
            if padded.spec != alone.spec or any(
                a != b and (a, b) != (length, short) for each in pairs for a, b in each
            ):
                break
            if padded.has_values_of(alone, 4, self._device):
                return [[tuple(at for at, (a, b) in enumerate(e[1:]) if a != b) for e in pairs]]
        return [None]
