"""Takes factors that vary, such as a learning rate, out of matrix products and convolutions.

cuBLAS and cuDNN are given them by value, so a recording would hold for one value only.
"""

from __future__ import annotations

from typing import Any

from threadctx._libraries.theano.pool import recordable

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


def with_factors_on_gpu(graph: Any) -> list[Any]:
    """New outputs, over the graph's own inputs. The graph is not changed."""
    nodes = graph.toposort()
    varying, new = varying_in(nodes, graph.inputs), dict[Any, Any]()
    for node in nodes:
        inputs = [new.get(each, each) for each in node.inputs]
        for factor, array in _FACTORS.get(type(node.op).__name__, ()):
            if node.inputs[factor] in varying and inputs[factor].dtype == inputs[array].dtype:
                inputs[array] = _scaled(inputs[array], inputs[factor])
                inputs[factor] = inputs[factor].type.filter_variable(1)
        new.update(zip(node.outputs, node.clone_with_new_inputs(inputs).outputs))
    return [new.get(each, each) for each in graph.outputs]


def _scaled(array: Any, factor: Any) -> Any:
    from theano import scalar, tensor
    from theano.gpuarray import as_gpuarray_variable, elemwise

    is_wrapped = factor.owner is not None and isinstance(factor.owner.op, tensor.ScalarFromTensor)
    factor = factor.owner.inputs[0] if is_wrapped else tensor.as_tensor_variable(factor)
    on_gpu = as_gpuarray_variable(factor, array.type.context_name)
    spread = elemwise.GpuDimShuffle((), ["x"] * array.ndim)(on_gpu)
    return elemwise.GpuElemwise(scalar.mul)(array, spread)
