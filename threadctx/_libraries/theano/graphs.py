"""Looks inside Theano's compiled functions, and at its contexts. Changes nothing."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

Cell = list[Any]  # Theano keeps a variable's value in a list of one, which functions share

# Their ops call cuDNN, MAGMA, cuSOLVER, warp-ctc or cuFFT in whatever context is current.
_DIRECT_MODULES = {f"theano.gpuarray.{name}" for name in ("ctc", "dnn", "fft", "linalg")}


def attributes_of(op: Any) -> dict[str, Any]:
    """A copy, since a call on another thread may add to them, as a scan's first does."""
    return dict(getattr(op, "__dict__", {}))


def inner_functions(op: Any) -> dict[str, Any]:
    """The compiled functions that an op, such as scan, keeps in its attributes."""
    function_class = sys.modules["theano.compile.function_module"].Function
    attributes = attributes_of(op)
    return {name: value for name, value in attributes.items() if isinstance(value, function_class)}


def all_nodes(function: Any) -> Iterator[Any]:
    for node in function.maker.fgraph.toposort():
        yield node
        for inner in inner_functions(node.op).values():
            yield from all_nodes(inner)


def all_functions(function: Any) -> Iterator[Any]:
    """The function, and those inside its ops at any depth."""
    yield function
    for node in all_nodes(function):
        yield from inner_functions(node.op).values()


def intermediate_cells(function: Any) -> list[Cell]:
    """Those of all that the function computes. Theano reuses their arrays between calls."""
    return [cell for each, cell in function.fn.storage_map.items() if each.owner is not None]


def is_on_gpu(variable: Any) -> bool:
    return getattr(variable.type, "context_name", "cpu") != "cpu"


def is_cuda(context: Any) -> bool:
    return bool(context.kind == b"cuda")


def is_cudnn(op: Any) -> bool:
    return type(op).__module__ == "theano.gpuarray.dnn"


def calls_cuda_directly(op: Any) -> bool:
    if any(base.__module__ in _DIRECT_MODULES for base in type(op).__mro__):
        return True
    if type(op).__module__.startswith("theano."):
        return False
    try:
        source = inspect.getsource(type(op))
    except (OSError, TypeError):
        source = ""
    return "cuda_enter" in source + "".join(getattr(op, "func_codes", ()))


def contexts() -> dict[Any, Any]:
    """Theano's contexts by name; None names the default. Imports nothing.

    Any thread may add one, so loop over a copy.
    """
    return getattr(sys.modules.get("theano.gpuarray.type"), "_context_reg", {})


def parse_contexts(flag: str) -> dict[str, str]:
    """Theano's `contexts` flag, such as "dev0->cuda0;dev1->cuda1"."""
    pairs = (entry.split("->", 1) for entry in flag.split(";") if "->" in entry)
    return {name.strip(): device.strip() for name, device in pairs}


def cuda_contexts_of(variables: Any) -> list[Any]:
    named = contexts()
    names = [variable.type.context_name for variable in variables if is_on_gpu(variable)]
    return list(dict.fromkeys(named[name] for name in names if is_cuda(named[name])))


def kept_inputs(function: Any) -> dict[int, tuple[Any, Cell]]:
    """By position, the inputs whose value outlasts a call: each one's `In` and its cell."""
    container_class = sys.modules["theano.gof"].Container
    pairs = enumerate(zip(function.maker.inputs, function.input_storage))
    return {
        position: (spec, container.storage)
        for position, (spec, container) in pairs
        if spec.update is not None or isinstance(spec.value, container_class)
    }


class Cells(NamedTuple):
    read: list[Cell]
    changed: list[Cell]
    random: list[Cell]  # the states of random streams, which a call moves on


def cells_of(function: Any) -> Cells:
    random_type = sys.modules["theano.tensor.raw_random"].RandomStateType
    cells = Cells([], [], [])
    for spec, cell in kept_inputs(function).values():
        is_mrg_state = getattr(spec.variable.tag, "is_rng", False)
        if spec.update is None:
            cells.read.append(cell)
        elif isinstance(spec.variable.type, random_type) or is_mrg_state:
            cells.random.append(cell)
        else:
            cells.changed.append(cell)
    return cells
