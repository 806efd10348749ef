"""Watches one call of a module: its ops through a dispatch mode, and its Python code."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from threadctx._libraries.torch.indexes import IndexCheck
from threadctx._libraries.torch.op_rules import FACTORIES, RANKINGS, is_recordable
from threadctx._libraries.torch.ops import Block, Op, Source, is_plain, storage_of, tensors_in
from threadctx._libraries.torch.python_calls import PythonWatcher, here
from threadctx._libraries.torch.row_proof import Mixing, RowProof
from threadctx._libraries.torch.unwatched import call_unwatched

MOVES_VALUES = "it moves values between the GPU and the host"

# PyTorch may use these or not, depending on whether an axis has length 1.
_INCIDENTAL = frozenset(("add", "clone", "mul"))
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_LOOKUPS = frozenset(("embedding", "gather", "index", "index_select"))
_UNSEEN = "it uses memory that no op of PyTorch's has written"
# These views are over half of a Transformer's ops, and need only their operand noted.
_COMMON_VIEWS = {
    torch.ops.aten._unsafe_view.default,
    torch.ops.aten.expand.default,
    torch.ops.aten.t.default,
    torch.ops.aten.transpose.int,
    torch.ops.aten.view.default,
}
_WITH_SIZES = frozenset(("arange", "linspace"))


class Stopped(BaseException):
    """A trial was about to change something. No model catches it by mistake."""


class Tracer(TorchDispatchMode):  # type: ignore[misc]
    """For a real call with `rows` of 0, and otherwise for a trial with that many in its `inputs`.

    `effects` and `draws` stand in the way of any trial, `mixing` of joining calls, and
    `not_recordable` of replay. `read` has the tensors that it did not make, and `largest` the bytes
    of the largest that it did. `signature` is what must not depend on the number of rows, and
    `ranked` the first row of the last values that were sorted.
    """

    supports_higher_order_operators = True

    def __init__(self, inputs: list[Any], device: Any, rows: int = 0) -> None:
        super().__init__()
        self._device, self._is_trial, self._is_watching = device, rows > 0, False
        self.python = PythonWatcher(self._on_escape, self._stop_watching)
        self.indexes = IndexCheck(inputs)
        self.rows = RowProof(rows, self.block_of) if rows > 1 else None
        self.effects: str | None = None
        self.draws: str | None = None
        self.mixing: str | None = None
        self.not_recordable: str | None = None
        self.read: list[Any] = []
        self.signature: set[object] = set()
        self.largest, self.ranked = 0, None
        self._blocks: dict[int, Block] = {}
        for each in filter(is_plain, inputs):
            block = self._blocks[storage_of(each)] = Block(each, Source.ARGUMENTS, outlives=True)
            block.step = each.nbytes // rows if rows > 1 else 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    def watch(self, function: Callable[[], Any]) -> Any:
        previous, self._is_watching = sys.getprofile(), True
        _push_mode(self)  # `with` would also set globals that other threads read
        sys.setprofile(self.python.on_event)
        try:
            return function()
        finally:
            self._stop_watching()
            sys.setprofile(previous if callable(previous) else None)
            self.effects = self.python.effects or self.effects
            self.draws = self.python.draws or self.draws
            self.mixing = self.mixing or self.python.asks_of_capture

    def _stop_watching(self) -> None:
        """The compiler would skip a function for good if it met a dispatch mode."""
        if self._is_watching:
            self._is_watching = False
            sys.setprofile(None)
            _pop_mode()

    def block_of(self, tensor: Any) -> Block:
        if (block := self._blocks.get(storage_of(tensor))) is None:
            # The guards hold the values of a GPU model's tensors on the CPU.
            source = Source.WEIGHTS if tensor.device == self._device else Source.CONSTANTS
            block = self._blocks[storage_of(tensor)] = Block(tensor, source, outlives=True)
            self.read.append(tensor)
            is_number = tensor.is_cpu and not tensor.dim()  # TorchScript makes those with no op
            self.signature.add(repr(tensor.item()) if is_number else storage_of(tensor))
        return block

    def note_result(self, tensors: list[Any]) -> None:
        self._refuse_blank(list(filter(is_plain, tensors)))
        for block in map(self.block_of, filter(is_plain, tensors)):
            self.draws, self.mixing = self.draws or block.drawn, self.mixing or block.mixing

    def _refuse_blank(self, tensors: list[Any]) -> None:
        """A kernel that the dispatcher does not see may have filled them."""
        if any(self.block_of(each).is_blank and each.numel() for each in tensors):
            self.effects = self.effects or _UNSEEN + here()

    def _on_escape(self, tensor: Any, how: str) -> None:
        if how in ("tolist", "numpy") and is_plain(tensor):
            self._note_read([tensor], f"{how}()")
        elif tensor is None or not is_plain(tensor) or not self._is_weight(tensor):
            self.effects = f"it gives a tensor's memory to code that PyTorch does not see{here()}"

    def _is_weight(self, tensor: Any) -> bool:
        block = self.block_of(tensor)
        return block.outlives and block.source is not Source.ARGUMENTS

    def _note_read(self, tensors: list[Any], name: str) -> None:
        """Values reach Python, or decide a shape, so that any branch may follow."""
        for each in tensors:
            block = self.block_of(each)
            self.draws = self.draws or block.drawn
            if block.source is not Source.CONSTANTS:
                whose = "several rows" if block.source is Source.ARGUMENTS else "a weight"
                self.mixing = self.mixing or f"{name} takes values of {whose} to Python{here()}"
            if not each.is_cpu:
                self._refuse_recording(MOVES_VALUES)

    def _refuse_recording(self, reason: str) -> None:
        self.not_recordable = self.not_recordable or reason + here()

    def __torch_dispatch__(self, op: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_unwatched(self._dispatch, op, args, kwargs or {})

    def _dispatch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        is_common_view = function in _COMMON_VIEWS and is_plain(args[0])
        if is_common_view and not self.indexes.has_input_values(args[0]):
            self.block_of(args[0])
            return function(*args, **kwargs)
        is_known = function.namespace in ("aten", "prim")
        op = Op(function, args, kwargs, self.block_of) if is_known else None
        if op is None or not all(map(is_plain, op.given)):
            self.effects = (
                self.effects or f"the pool has no rule for this use of {function}{here()}"
            )
            return function(*args, **kwargs)
        if torch.is_inference_mode_enabled() and function.has_kernel_for_dispatch_key(_COMPOSITE):
            return self._run_parts(function, args, kwargs)
        if op.name == "lift_fresh":
            self._blocks[storage_of(args[0])] = Block(args[0], Source.CONSTANTS)
            self.signature.update(args[0].flatten()[:8].tolist())
            if args[0].is_cuda and args[0].numel():
                self._refuse_recording(MOVES_VALUES)
        elif op.name in FACTORIES:
            op.given = []
        blocks = list(map(self.block_of, op.given))
        self._before(op)
        result = function(*args, **kwargs)
        op.made = tensors_in([result])
        if not all(map(is_plain, op.made)):
            self.effects = self.effects or f"{op.name} makes a sparse or nested tensor{here()}"
            return result
        storages = set(map(storage_of, op.given))
        is_view = "inplace_view" in op.tags or not op.written
        is_view = is_view and bool(op.made) and storages.issuperset(map(storage_of, op.made))
        self.indexes.follow(op, args, kwargs, is_view=is_view)
        if not is_view and op.function.namespace == "aten":
            self._after(op, blocks, storages)
        return result

    def _run_parts(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """With no autograd, an op such as `linear` comes here before it has been taken apart."""
        _push_mode(self)
        try:
            return function._op_dk(_COMPOSITE, *args, **kwargs)
        finally:
            _pop_mode()

    def _before(self, op: Op) -> None:
        for block in map(self.block_of, op.written):
            if block.outlives:
                what = "its arguments" if block.source is Source.ARGUMENTS else "a lasting tensor"
                self.effects = f"it changes {what}{here()}"
                if self._is_trial:
                    raise Stopped
        self.indexes.check(op)
        if self.rows and op.written:
            self.rows.check_before_write(op)

    def _after(self, op: Op, blocks: list[Block], storages: set[int]) -> None:
        source = max((block.source for block in blocks), default=Source.CONSTANTS)
        drawn = next((block.drawn for block in blocks if block.drawn), None)
        if op.is_random():
            drawn = f"it draws random numbers{here()}"
            if not all(each.is_cpu for each in op.made):  # on the CPU it may never be used
                self.draws = drawn
        if any(block.is_blank for block in blocks):
            self._refuse_blank(
                [each for each in op.given if not any(each is w for w in op.written)]
            )
        is_picked = op.name in _LOOKUPS or any(
            block.is_picked or (block.outlives and each.nbytes < each.untyped_storage().nbytes())
            for each, block in zip(op.given, blocks)
        )
        op.made += [each for each in op.written if not any(each is made for made in op.made)]
        for each in op.made:
            if storage_of(each) not in storages:
                self._blocks[storage_of(each)] = Block(each, source)
                self.block_of(each).is_blank = "empty" in op.name
                self.largest = max(self.largest, each.nbytes)
            block = self.block_of(each)
            if not block.outlives:
                block.source, block.drawn = max(block.source, source), block.drawn or drawn
                block.is_picked |= is_picked
        if not op.made or _has_data_dependent_shape(op):
            self._note_read(op.given, op.name)
        if self._is_trial:
            self._note_trial(op, source)
        for each in op.written:
            self.block_of(each).is_blank = False

    def _note_trial(self, op: Op, source: Source) -> None:
        on_cpu = {each.is_cpu for each in op.given + op.made}
        if op.name in ("_to_copy", "copy") and len(on_cpu) > 1:
            self._refuse_recording(MOVES_VALUES)
        elif False in on_cpu and not is_recordable(op):
            self._refuse_recording(f"{op.name} is not known to be safe to record")
        if op.name not in _WITH_SIZES:
            numbers = (op[name] for name in op.scalars if type(op[name]) in (int, float))
            self.signature.update(repr(float(number)) for number in numbers if number not in (0, 1))
        is_arithmetic = "pointwise" in op.tags and op.name not in _INCIDENTAL
        if is_arithmetic and source is Source.ARGUMENTS:
            self.signature.add(op.name)
        if op.name in RANKINGS and op.given[0].is_floating_point() and source is Source.ARGUMENTS:
            with suppress(Mixing):
                self.ranked = self.rows.first_row(op.given[0]) if self.rows else op.given[0]
        if self.rows:
            op.made = [each for each in op.made if not self.block_of(each).outlives] or op.made
            self.rows.follow(op)


def _has_data_dependent_shape(op: Op) -> bool:
    if op.name == "index":
        return any(each.dtype in (torch.bool, torch.uint8) for each in op.given[1:])
    return "dynamic_output_shape" in op.tags
