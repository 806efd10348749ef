"""Copies a compiled function by linking its optimised graph again.

Function.copy() will not do: it forgets the order of in-place ops, shares scan's inner function
and changes the return type.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano.functions import call_without_access
from threadctx._libraries.theano.graphs import Cell, attributes_of, inner_functions, kept_inputs

CellFor = Callable[[Any, Cell], Cell]


def relink(function: Any, cell_for: CellFor, adopt: Callable[[Any], Any], op: Any = None) -> Any:
    """A function with storage of its own. Hold the compile lock.

    `cell_for` chooses the cell of each kept input. `adopt` converts each constant. The copy takes
    no lock unless it is inside an `op`, where it may read variables that the pool does not know of.
    """
    import theano

    maker = function.maker
    if type(maker) is not theano.FunctionMaker:
        raise ThreadCtxError(
            f"A function compiled in {type(maker.mode).__name__} cannot be copied safely. Compile "
            "it in an ordinary mode, such as FAST_RUN."
        )
    duplicate = theano.FunctionMaker(
        maker.inputs,
        maker.outputs,
        maker.mode,
        function_builder=maker.function_builder,
        on_unused_input="ignore",
        fgraph=_copy_graph(maker.fgraph, cell_for, adopt),
        output_keys=maker.output_keys,
        name=function.name,
    )
    duplicate.unpack_single, duplicate.return_none = maker.unpack_single, maker.return_none
    in_scan = isinstance(op, theano.scan_module.scan_op.Scan)
    kept = {} if in_scan else kept_inputs(function)  # scan sets every input itself, each step
    storage = [
        theano.gof.Container(spec.variable, cell_for(*kept[position]))
        if position in kept
        else adopt(copy.copy(spec.value) if spec.mutable else spec.value)
        for position, spec in enumerate(maker.inputs)
    ]
    with theano.change_flags(compute_test_value="off"):
        result = duplicate.create(storage)
    result.trust_input = function.trust_input
    if op is None:
        call_without_access(result)
    return result


def _copy_graph(fgraph: Any, cell_for: CellFor, adopt: Callable[[Any], Any]) -> Any:
    import theano

    inputs, outputs = theano.gof.graph.clone(fgraph.inputs, fgraph.outputs)
    for node in theano.gof.graph.io_toposort(inputs, outputs):
        _refuse_hidden_state(node.op)
        inner = inner_functions(node.op)
        if inner:
            node.op = copy.copy(node.op)
            for name, function in inner.items():
                setattr(node.op, name, relink(function, cell_for, adopt, node.op))
    for variable in theano.gof.graph.inputs(outputs):
        if isinstance(variable, theano.Constant):
            variable.data = adopt(variable.data)
    result = theano.FunctionGraph(
        inputs, outputs, clone=False, update_mapping=fgraph.update_mapping
    )
    if hasattr(fgraph, "destroy_handler"):
        result.attach_feature(theano.gof.DestroyHandler())
    return result


def _refuse_hidden_state(op: Any) -> None:
    import theano

    if isinstance(op, theano.scan_module.scan_op.Scan):
        return
    held = [
        item
        for value in attributes_of(op).values()
        if isinstance(value, (list, tuple, set, dict))
        for item in list(value.values() if isinstance(value, dict) else value)
    ]
    if any(isinstance(item, theano.compile.Function) for item in held):
        problem = "keeps compiled functions in a collection"
    elif any(
        spec.update is not None
        for function in inner_functions(op).values()
        for spec in function.maker.inputs
    ):
        problem = "has an inner function that updates variables"
    else:
        return
    raise ThreadCtxError(
        f"The op {op} {problem}, so it cannot be copied safely. Express it with OpFromGraph or "
        "scan, or call the function under a lock."
    )
