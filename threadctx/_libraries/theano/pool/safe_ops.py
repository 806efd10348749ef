"""The ops that a recording may hold. tests/libraries/theano/pool/test_safe_ops.py runs each.

An op on the GPU is safe if it allocates, copies and launches through libgpuarray's tables, or calls
cuDNN, and keeps no state. The block-sparse ops are not: they hand over pointers from the stack.
"""

from __future__ import annotations

from typing import Any

from threadctx._libraries.theano.graphs import is_on_gpu

ON_GPU = frozenset(
    """
    GpuFromHost HostFromGpu GpuAlloc GpuAllocEmpty GpuContiguous GpuReshape GpuJoin GpuSplit GpuEye
    GpuElemwise GpuDimShuffle GpuCAReduceCuda GpuMaxAndArgmax GpuCumOp
    GpuGemv GpuGemm GpuGer GpuDot22 GpuGemmBatch
    GpuSubtensor GpuIncSubtensor GpuAdvancedSubtensor1 GpuAdvancedIncSubtensor1_dev20
    GpuSoftmax GpuSoftmaxWithBias
    GpuCrossentropySoftmaxArgmax1HotWithBias GpuCrossentropySoftmax1HotWithBiasDx
    GpuCorrMM GpuCorrMM_gradWeights GpuCorrMM_gradInputs
    GpuCorr3dMM GpuCorr3dMM_gradWeights GpuCorr3dMM_gradInputs
    GpuPool GpuMaxPoolGrad GpuAveragePoolGrad GpuImages2Neibs
    GPUA_mrg_uniform
    """.split()  # noqa: SIM905
)
WITH_CUDNN = frozenset(
    """
    GpuDnnConvDesc GpuDnnConv GpuDnnConvGradW GpuDnnConvGradI GpuDnnPool GpuDnnPoolGrad
    GpuDnnSoftmax GpuDnnSoftmaxGrad GpuDnnReduction
    GpuDnnBatchNorm GpuDnnBatchNormInference GpuDnnBatchNormGrad
    """.split()  # noqa: SIM905
)
# They read a shape, or pass arrays on to a branch or an inner function.
_ANYWHERE = frozenset(
    """
    Shape Shape_i Rebroadcast SpecifyShape Assert ViewOp OutputGuard DeepCopyOp
    IfElse Scan OpFromGraph
    """.split()  # noqa: SIM905
)
# Every op of these is a pure function of its inputs.
_HOST_MODULES = (
    *("theano.scalar.", "theano.gpuarray.elemwise", "theano.tensor.basic", "theano.tensor.blas"),
    *("theano.tensor.elemwise", "theano.tensor.extra_ops", "theano.tensor.nnet."),
    *("theano.tensor.opt", "theano.tensor.sort", "theano.tensor.subtensor"),
    *("theano.tensor.signal.", "theano.tensor.type_other"),
)


def is_safe(node: Any) -> bool:
    kind = type(node.op)
    if not kind.__module__.startswith("theano."):
        return False
    if kind.__name__ in _ANYWHERE or kind.__name__ in ON_GPU or kind.__name__ in WITH_CUDNN:
        return True
    return is_pure(node.op) and not any(map(is_on_gpu, node.outputs))


def is_pure(op: Any) -> bool:
    """For an op on the host, or a scalar op inside an element-wise one."""
    return type(op).__module__.startswith(_HOST_MODULES)


def impure_scalar_ops(op: Any) -> list[Any]:
    """Those inside an element-wise op or a composite one, at any depth."""
    inner = [node.op for node in getattr(getattr(op, "fgraph", None), "apply_nodes", ())]
    inner = [op.scalar_op] if hasattr(op, "scalar_op") else inner
    return [
        found for each in inner for found in (impure_scalar_ops(each) if is_pure(each) else [each])
    ]
