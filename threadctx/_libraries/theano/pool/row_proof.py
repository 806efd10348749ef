"""Proves from a function's graph that its rows do not affect each other, so calls can be joined.

Each variable of the unoptimised graph gets one of these values:

    a number   known in this call, such as a constant or Keras's learning phase
    Fixed      independent of the rows and of their number
    Count      the number of rows, times something fixed
    a list     a short vector of the three above, such as a shape
    Rows       an array in which each row has its own part of one axis
    a string   why it is none of these, which matters only if it reaches an output
"""

from __future__ import annotations

import math
import operator
import os
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, Callable

from threadctx._libraries.theano.pool import safe_ops
from threadctx._libraries.theano.pool.recordable import OpReason, blame
from threadctx._serving.backend import NO_ROW

Factors = Counter[Any]  # a product of lengths, each a number or a token that stands for one
_TRIED = "a length that only a trial can show to be whole"


@dataclass(frozen=True)
class Fixed:
    factors: Factors = field(default_factory=lambda: Counter([object()]))


@dataclass(frozen=True)
class Count:
    factors: Factors


@dataclass(frozen=True)
class Rows:
    """`axis` runs over (outer, rows, inner), since a reshape may merge others with the rows."""

    axis: int
    outer: Factors = field(default_factory=Counter)
    inner: Factors = field(default_factory=Counter)


def prove_rows_apart(function: Any, scalars: dict[int, Any]) -> tuple[str | None, bool]:
    """Why row i of an output may depend on more than row i of the inputs, or None; and whether
    that None needs a trial.

    `scalars` has the 0-d inputs' values, by position among the explicit inputs. Updates are not
    examined. The graph lacks the lengths that would show that a reshape to (-1, ...) divides one
    row evenly. So a proof that assumes it holds only for those shapes of input at which a call with
    one row succeeds and returns one row.
    """
    graph = _Graph({}, [])
    explicit = [spec.variable for spec in function.maker.inputs if not spec.implicit]
    for position, variable in enumerate(explicit):
        pattern = getattr(variable.type, "broadcastable", None)
        if pattern is None or pattern[:1] == (True,):
            return "it takes something other than an array with any number of rows", False
        if pattern:
            graph.values[variable] = Rows(0)
        elif position in scalars:
            graph.values[variable] = _number(scalars[position], variable)
    for value in graph.walk([spec.variable for spec in function.maker.outputs]):
        if not _on(value, 0) or value.outer or value.inner.keys() - {_TRIED}:
            return value if isinstance(value, str) else NO_ROW, False
    return None, bool(graph.assumed)


class _Graph:
    def __init__(self, given: dict[Any, Any], assumed: list[Any]) -> None:
        self.values, self.assumed = given, assumed

    def walk(self, outputs: list[Any]) -> list[Any]:
        for node in sys.modules["theano.gof.graph"].io_toposort(list(self.values), outputs):
            results = self._apply(node, [self.value(each) for each in node.inputs])
            for variable, value in zip(node.outputs, results):
                if isinstance(value, Rows) and variable.broadcastable[value.axis]:
                    value = _blame(node, "{} needs a single row")
                self.values.setdefault(variable, value)
        return [self.value(each) for each in outputs]

    def value(self, variable: Any) -> Any:
        if variable not in self.values:  # a constant, a shared variable or an unknown scalar
            data: Any = getattr(variable, "data", None)
            is_small = hasattr(data, "dtype") and data.ndim <= 1 and data.size <= 32
            self.values[variable] = data.tolist() if is_small else Fixed()
        return self.values[variable]

    def length(self, variable: Any, axis: int) -> Any:
        value, node = self.value(variable), variable.owner
        if _on(value, axis):
            return Count(value.outer + value.inner)
        if isinstance(value, list):
            return len(value)
        if getattr(variable, "broadcastable", [False] * (axis + 1))[axis]:
            return 1
        # tile() repeats the rows' axis once, and only its Alloc shows that.
        if node and _name(node.op) == "DimShuffle" and node.inputs[0] in self.values:
            return self.length(node.inputs[0], node.op.new_order[axis])
        if node and _name(node.op) == "Alloc" and _is_number(self.value(node.inputs[axis + 1])):
            return self.value(node.inputs[axis + 1])
        return Fixed(Counter([(variable, axis)]))

    def shape(self, variable: Any) -> list[Any]:
        return [self.length(variable, axis) for axis in range(variable.ndim)]

    def _apply(self, node: Any, args: list[Any]) -> list[Any]:
        name = _name(node.op)
        if name in _CHOOSING and (chosen := _CHOOSING[name](self, node, args)):
            return chosen
        result = _why_impure(node) or next((each for each in args if isinstance(each, str)), None)
        if result is None and name in _RULES:
            result = _RULES[name](self, node, args)
        if result is not None:
            return [result] * len(node.outputs)
        if all(map(_is_fixed, args)):
            return [Fixed() for _ in node.outputs]
        if not all(isinstance(each, Rows) or _is_fixed(each) for each in args):
            text = "{} uses the number of rows"
        elif name in _RULES:
            text = "{} works across rows"
        else:
            text = "{} is not known to keep rows apart"
        return [_blame(node, text)] * len(node.outputs)


def _name(op: Any) -> str:
    """Empty for an op from outside Theano, which may share a name with one inside."""
    kind = type(op)
    return kind.__name__.removeprefix("Gpu") if kind.__module__.startswith("theano.") else ""


def _why_impure(node: Any) -> str | None:
    module = type(node.op).__module__
    if module.endswith((".rng_mrg", ".raw_random")):
        return "it draws random numbers"
    is_known = _name(node.op) in _RULES or safe_ops.is_pure(node.op) or module in _LINEAR_ALGEBRA
    if is_known and not safe_ops.impure_scalar_ops(node.op):
        return None
    return _blame(node, "{} is not known to keep rows apart")


def _blame(node: Any, text: str) -> OpReason:
    op = type(node.op.scalar_op if _name(node.op) == "Elemwise" else node.op).__name__
    packages = [sys.modules.get(name) for name in ("theano", "keras", "threadctx")]
    folders = tuple(each.__path__[0] + os.sep for each in packages if each)
    stack = (getattr(node.outputs[0].tag, "trace", None) or [[]])[0]
    own = [frame for frame in stack if not frame[0].startswith(folders)]
    where = f", at {os.path.basename(own[-1][0])}:{own[-1][1]}" if own else ""
    return blame(op, text, where)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))


def _is_fixed(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_fixed, value))
    return not isinstance(value, (Count, Rows, str))


def _on(value: Any, axis: int) -> bool:
    return isinstance(value, Rows) and value.axis == axis


def _alike(one: Any, other: Any) -> bool:
    return isinstance(other, Rows) and _on(one, other.axis) and one.outer == other.outer


def _number(value: Any, variable: Any) -> Any:
    return sys.modules["numpy"].array(value).astype(variable.dtype).item()


def _factors(lengths: list[Any]) -> Factors:
    numbers = Counter(each for each in lengths if _is_number(each) and each != 1)
    return sum((each.factors for each in lengths if not _is_number(each)), numbers)


def _product(values: list[Any]) -> Any:
    if all(map(_is_number, values)):
        return math.prod(values)
    counts = sum(isinstance(each, Count) for each in values)
    is_length = (isinstance(v, (Fixed, Count)) or (_is_number(v) and v > 0) for v in values)
    if counts > 1 or not all(is_length):
        return None
    return (Count if counts else Fixed)(_factors(values))


def _aligned(ndim: int, operands: list[tuple[Any, Any]]) -> Rows | None:
    """The rows of variables that are broadcast together, each given with its value."""
    found = [
        replace(value, axis=value.axis + ndim - variable.ndim)
        for variable, value in operands
        if isinstance(value, Rows)
    ]
    if not found or not all(_alike(each, found[0]) for each in found):
        return None
    others = [pair for pair in operands if not isinstance(pair[1], Rows)]
    if not all(_is_spread(*pair, found[0].axis - ndim) for pair in others):
        return None
    return min(found, key=lambda rows: len(rows.inner))  # their lengths are equal at run time


def _is_spread(variable: Any, value: Any, axis: int) -> bool:
    """Whether every row sees the same of it. `axis` is negative."""
    return _is_fixed(value) and (variable.ndim < -axis or variable.broadcastable[axis])


# A rule returns the value of the node's outputs, or None if it can show nothing.


def _first(graph: _Graph, node: Any, args: list[Any]) -> Any:
    return args[0] if _is_fixed(args[1:]) else None


def _cast(node: Any, value: Any) -> Any:
    if isinstance(value, list):  # mean() casts a whole shape, and then takes one entry
        return [_cast(node, each) for each in value]
    if _is_number(value):
        return _number(value, node.outputs[0])
    if node.outputs[0].dtype in _LENGTH_TYPES or isinstance(value, (Rows, str)):
        return value
    return Fixed() if _is_fixed(value) else _blame(node, "{} uses the number of rows")


def _elemwise(graph: _Graph, node: Any, args: list[Any]) -> Any:
    name, output = _name(getattr(node.op, "scalar_op", None)), node.outputs[0]
    if name == "Cast":
        return _cast(node, args[0])
    if name in _FOLDED and len(args) == 2 and all(map(_is_number, args)):
        return _number(getattr(operator, _FOLDED[name])(*args), output)
    if name == "Mul" and output.dtype in _LENGTH_TYPES and all(output.broadcastable):
        return _product(args)
    return _aligned(output.ndim, list(zip(node.inputs, args)))


def _dimshuffle(graph: _Graph, node: Any, args: list[Any]) -> Any:
    if isinstance(args[0], Rows):
        return replace(args[0], axis=list(node.op.new_order).index(args[0].axis))
    return args[0] if node.inputs[0].ndim == 0 else None


def _reduce(graph: _Graph, node: Any, args: list[Any]) -> Any:
    rows, ndim = args[0], node.inputs[0].ndim
    if isinstance(rows, list) and _name(node.op) == "Prod" and node.outputs[0].ndim == 0:
        return _product(rows) if node.outputs[0].dtype in _LENGTH_TYPES else None
    if not isinstance(rows, Rows):
        return None
    axes = range(ndim) if node.op.axis is None else {axis % ndim for axis in node.op.axis}
    if rows.axis in axes:
        return None
    return replace(rows, axis=rows.axis - sum(axis < rows.axis for axis in axes))


def _along_axis(graph: _Graph, node: Any, args: list[Any]) -> Any:
    rows, axis = args[0], args[1] if len(args) > 1 else node.op.axis
    if isinstance(rows, Rows) and _is_number(axis) and axis % node.inputs[0].ndim != rows.axis:
        return rows
    return None


def _by_row(*positions: int) -> Callable[[_Graph, Any, list[Any]], Any]:
    """For an op that treats axis 0 of these inputs as a batch."""

    def rule(graph: _Graph, node: Any, args: list[Any]) -> Any:
        batches = [args[position] for position in positions]
        rest = [each for position, each in enumerate(args) if position not in positions]
        agree = all(_on(each, 0) and _alike(each, batches[0]) for each in batches)
        return batches[0] if agree and _is_fixed(rest) else None

    return rule


def _pool(graph: _Graph, node: Any, args: list[Any]) -> Any:
    return _by_row(0)(graph, node, args) if node.inputs[0].ndim > node.op.ndim else None


def _dot(graph: _Graph, node: Any, args: list[Any]) -> Any:
    left, right = args
    if _on(left, 0) and node.inputs[0].ndim == 2 and _is_fixed(right):
        return left
    if _on(right, 1) and _is_fixed(left):
        return replace(right, axis=node.outputs[0].ndim - 1)
    return None


def _take(graph: _Graph, node: Any, args: list[Any]) -> Any:
    table, indexes = args
    if isinstance(indexes, Rows) and _is_fixed(table):
        return indexes
    return table if isinstance(table, Rows) and table.axis > 0 and _is_fixed(indexes) else None


def _join(graph: _Graph, node: Any, args: list[Any]) -> Any:
    axis, *parts = args
    if all(isinstance(each, list) for each in parts):
        return [entry for part in parts for entry in part]
    if not _is_number(axis) or not all(isinstance(each, Rows) for each in parts):
        return None
    ndim = node.outputs[0].ndim
    rows = _aligned(ndim, list(zip(node.inputs[1:], parts)))
    return None if _on(rows, axis % ndim) else rows


def _alloc(graph: _Graph, node: Any, args: list[Any]) -> Any:
    ndim = node.outputs[0].ndim
    shape = args[len(args) - ndim :]
    counted = [axis for axis, length in enumerate(shape) if isinstance(length, Count)]
    if len(counted) != 1:
        return None
    axis = counted[0]
    if len(args) == ndim or _is_spread(node.inputs[0], args[0], axis - ndim):
        return Rows(axis, inner=shape[axis].factors)
    rows = _aligned(ndim, [(node.inputs[0], args[0])])
    return rows if _on(rows, axis) else None


def _index(node: Any, whole: Any, args: list[Any]) -> Any:
    """The value of `whole[...]`, where `args` fill the gaps in the op's list of indexes."""
    indexes = sys.modules["theano.tensor.subtensor"].get_idx_list([None, *args], node.op.idx_list)
    if isinstance(whole, list) and indexes and all(isinstance(each, int) for each in args):
        is_inside = isinstance(indexes[0], slice) or -len(whole) <= indexes[0] < len(whole)
        return whole[indexes[0]] if is_inside else None
    if not isinstance(whole, Rows) or not _is_fixed(args):
        return None
    if indexes[whole.axis : whole.axis + 1] not in ((), (slice(None),), (slice(0, None),)):
        return None
    dropped = sum(not isinstance(each, slice) for each in indexes[: whole.axis])
    return replace(whole, axis=whole.axis - dropped)


def _set_subtensor(graph: _Graph, node: Any, args: list[Any]) -> Any:
    whole, new, *indexes = args
    part = _index(node, whole, indexes)
    if not isinstance(part, Rows):
        return None
    ndim = node.outputs[0].ndim - sum(not isinstance(each, slice) for each in node.op.idx_list)
    if isinstance(new, Rows):
        fits = new.axis - node.inputs[1].ndim == part.axis - ndim and new.outer == part.outer
        return whole if fits and new.inner == part.inner else None
    return whole if _is_spread(node.inputs[1], new, part.axis - ndim) else None


def _reshape(graph: _Graph, node: Any, args: list[Any]) -> Any:
    """A reshape keeps the elements' order, so the lengths before the rows must stay before them."""
    rows, target = args
    if not isinstance(rows, Rows) or not isinstance(target, list):
        return None
    axes = [axis for axis, length in enumerate(target) if not _is_fixed(length)]
    axes = axes or [axis for axis, length in enumerate(target) if length == -1]
    if len(axes) != 1 or isinstance(target[axes[0]], str):
        return None
    axis, shape = axes[0], graph.shape(node.inputs[0])
    before, leading = _factors(shape[: rows.axis]) + rows.outer, _factors(target[:axis])
    after, trailing = _factors(shape[rows.axis + 1 :]) + rows.inner, _factors(target[axis + 1 :])
    if leading - before:
        return None
    outer = before - leading
    if isinstance(target[axis], Count):
        factors = target[axis].factors
        return None if outer - factors else Rows(axis, outer, factors - outer)
    if not trailing - after:
        return Rows(axis, outer, after - trailing)
    if outer:
        return None
    graph.assumed.append(node)
    return Rows(axis, inner=Counter([_TRIED]))


# These rules see failures too, and return a value for each output.


def _switch(graph: _Graph, node: Any, args: list[Any]) -> list[Any] | None:
    if _name(node.op.scalar_op) != "Switch" or not _is_number(args[0]):
        return None
    taken = 1 if args[0] else 2
    is_whole = node.inputs[taken].broadcastable == node.outputs[0].broadcastable
    return [_cast(node, args[taken])] if is_whole else None


def _if_else(graph: _Graph, node: Any, args: list[Any]) -> list[Any]:
    condition, yes, no = args[0], args[1 : 1 + len(node.outputs)], args[1 + len(node.outputs) :]
    if _is_number(condition):
        return yes if condition else no

    def either(one: Any, other: Any) -> Any:
        if _is_fixed([condition, one, other]):
            return Fixed()
        if _is_fixed(condition) and one == other:
            return one
        reasons = (each for each in (condition, one, other) if isinstance(each, str))
        return next(reasons, None) or _blame(node, "{} works across rows")

    return list(map(either, yes, no))


def _scan(graph: _Graph, node: Any, args: list[Any]) -> list[Any] | None:
    op, across = node.op, _blame(node, "{} works across rows")
    if op.as_while or op.n_mit_mot:
        return None
    if not _is_fixed(args[0]):
        return [args[0] if isinstance(args[0], str) else across] * len(node.outputs)

    def shift(value: Any, by: int) -> Any:
        """Adds or removes the axis of time."""
        if isinstance(value, Rows):
            return replace(value, axis=value.axis + by) if value.axis + by >= 0 else across
        return value if isinstance(value, str) else Fixed() if _is_fixed(value) else across

    timed, end = len(op.tap_array), 1 + op.n_seqs + len(op.tap_array) + op.n_shared_outs
    sequences = [shift(each, -1) for each in args[1 : 1 + op.n_seqs]]
    states = [shift(each, -(i < timed)) for i, each in enumerate(args[1 + op.n_seqs : end])]
    taps = [*map(len, op.tap_array), *[1] * op.n_shared_outs]
    while True:  # a state that fails may spoil another on the next step
        past = [shift(state, 0) for state, count in zip(states, taps) for _ in range(count)]
        given = dict(zip(op.inputs, sequences + past + args[end + op.n_nit_sot :]))
        results = _Graph(given, graph.assumed).walk(op.outputs)
        carried = results[:timed] + results[timed + op.n_nit_sot :]
        settled = [_carry(old, new, across) for old, new in zip(states, carried)]
        if settled == states:
            stacked = states[:timed] + results[timed : timed + op.n_nit_sot]
            return [shift(each, 1) for each in stacked] + states[timed:]
        states = settled


def _carry(old: Any, new: Any, across: str) -> Any:
    """A scan's state keeps its value only if a step leaves the rows where they were."""
    if isinstance(old, str) or _is_fixed([old, new]) or _alike(new, old):
        return old
    return new if isinstance(new, str) else across


_LENGTH_TYPES = ("int32", "int64")
_FOLDED = {name: name.lower() for name in ("Add", "Sub", "Mul", "LT", "LE", "GT", "GE", "EQ")}
_FOLDED["NEQ"] = "ne"
_LINEAR_ALGEBRA = ("theano.tensor.nlinalg", "theano.tensor.slinalg")
_CHOOSING = {"Elemwise": _switch, "IfElse": _if_else, "Scan": _scan}
_RULES: dict[str, Callable[[_Graph, Any, list[Any]], Any]] = {
    name: rule
    for names, rule in {
        "HostFromGpu FromHost ToGpu Contiguous CpuContiguous Rebroadcast Assert": _first,
        "ViewOp DeepCopyOp ScalarFromTensor TensorFromScalar": _first,
        "ZeroGrad DisconnectedGrad GradClip GradScale": _first,
        "Elemwise AbstractBatchNormInference DnnBatchNormInference": _elemwise,
        "Sum Prod All Any CAReduce MaxAndArgmax Argmax": _reduce,
        "CumOp SortOp ArgSortOp": _along_axis,
        "Softmax LogSoftmax SoftmaxWithBias AbstractConv2d AbstractConv3d": _by_row(0),
        "AbstractConv2d_gradInputs AbstractConv3d_gradInputs": _by_row(1),
        "BatchedDot": _by_row(0, 1),
        "Dot Dot22": _dot,
        "Pool": _pool,
        "DimShuffle": _dimshuffle,
        "Reshape": _reshape,
        "Join": _join,
        "Alloc AllocEmpty": _alloc,
        "AdvancedSubtensor1": _take,
        "IncSubtensor": _set_subtensor,
        "Subtensor": lambda graph, node, args: _index(node, args[0], args[1:]),
        "Shape": lambda graph, node, args: graph.shape(node.inputs[0]),
        "Shape_i": lambda graph, node, args: graph.length(node.inputs[0], node.op.i),
        "MakeVector": lambda graph, node, args: args,
    }.items()
    for name in names.split()
}
