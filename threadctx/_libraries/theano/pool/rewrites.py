"""Changes a training step's graph, so that it can be recorded and is quick to replay."""

from __future__ import annotations

from typing import Any

from threadctx._libraries.theano.pool import recordable

# cuBLAS and cuDNN take factors by value, so a recording would hold for one learning rate only.
# For each op, the position of each factor, with that of an array which may be scaled instead.
_FACTORS = {
    **dict.fromkeys(("GpuGemm", "GpuGemv", "GpuGemmBatch"), ((1, 2), (4, 0))),
    **dict.fromkeys(("GpuDnnConv", "GpuDnnConvGradW", "GpuDnnConvGradI"), ((4, 1), (5, 2))),
    "GpuGer": ((1, 2),),
}


def varying_in(nodes: list[Any], inputs: list[Any]) -> set[Any]:
    """The variables that depend on the values of `inputs`. The nodes must be in order."""
    varying = set(inputs)
    for node in nodes:
        if not recordable.needs_only_shapes(node) and varying.intersection(node.inputs):
            varying.update(node.outputs)
    return varying


def rewritten(graph: Any) -> list[Any]:
    """New outputs, over the graph's own inputs. The graph is not changed."""
    nodes = graph.toposort()
    varying, new = varying_in(nodes, graph.inputs), dict[Any, Any]()
    for node in nodes:
        inputs = [new.get(each, each) for each in node.inputs]
        for factor, array in _FACTORS.get(type(node.op).__name__, ()):
            if node.inputs[factor] in varying and inputs[factor].dtype == inputs[array].dtype:
                inputs[array] = _scaled(inputs[array], inputs[factor])
                inputs[factor] = inputs[factor].type.filter_variable(1)
        outputs = node.clone_with_new_inputs(inputs).outputs
        new.update(zip(node.outputs, [column_sums(*inputs)] if _sums_columns(node) else outputs))
    return [new.get(each, each) for each in graph.outputs]


def _scaled(array: Any, factor: Any) -> Any:
    from theano import scalar, tensor
    from theano.gpuarray import as_gpuarray_variable, elemwise

    is_wrapped = factor.owner is not None and isinstance(factor.owner.op, tensor.ScalarFromTensor)
    factor = factor.owner.inputs[0] if is_wrapped else tensor.as_tensor_variable(factor)
    on_gpu = as_gpuarray_variable(factor, array.type.context_name)
    spread = elemwise.GpuDimShuffle((), ["x"] * array.ndim)(on_gpu)
    return elemwise.GpuElemwise(scalar.mul)(array, spread)


def _sums_columns(node: Any) -> bool:
    op = node.op
    if type(op).__name__ != "GpuDnnReduction" or (op.red_op, op.axis) != ("add", (0,)):
        return False
    (x,) = node.inputs
    return x.ndim == 2 and {x.dtype, op.dtype, op.acc_dtype} in ({"float32"}, {"float64"})


def column_sums(x: Any) -> Any:
    """As a product. For a convolution's bias, cuDNN's sum takes longer than all else in a step."""
    from theano import compile, tensor
    from theano.gpuarray import basic_ops, blas, elemwise

    one, rows = tensor.constant(1, dtype=x.dtype), compile.ops.Shape_i(0)(x)
    ones = basic_ops.GpuAlloc(x.type.context_name)(one, 1, rows)
    return elemwise.GpuDimShuffle((True, x.broadcastable[1]), [1])(blas.gpu_dot22(ones, x))
