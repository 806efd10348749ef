"""Mends which of Theano's ops run on the GPU, and how."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from threadctx._libraries.theano.graphs import contexts, is_cuda, is_on_gpu
from threadctx._libraries.theano.placement import is_following
from threadctx._patching.patches import patch, replace, wrap

_VOLTA = 70


@patch("theano", "ops on the GPU")
def mend_ops() -> None:
    """Transfers take any layout. `any`, `all`, `argmax`, `to_one_hot` and softmax's gradient stay
    on the GPU, and `topk` runs on the host where its kernels cannot be compiled.
    """
    theano = sys.modules["theano"]
    tensor, back_end = theano.tensor, sys.modules["theano.gpuarray.opt"]
    wrap(sys.modules["theano.gpuarray.basic_ops"].GpuToGpu, "make_node", _transfer_whole)
    wrap(tensor.extra_ops, "to_one_hot", _one_hot)
    for optimizers in (back_end.gpu_optimizer, back_end.gpu_optimizer2):
        wrap(optimizers["local_gpua_topkop"], "transform", _unless_from_volta)
    replace(sys.modules["theano.tensor.sort"], "_topk_py_impl", _top_on_host)
    reductions = [tensor.elemwise.Any, tensor.elemwise.All, tensor.Argmax, tensor.nnet.SoftmaxGrad]
    rewrite = theano.gof.local_optimizer(reductions)(_with_gpu_reductions)
    back_end.register_opt(name="threadctx_reductions")(rewrite)


def _transfer_whole(make_node: Callable[..., Any], op: Any, x: Any) -> Any:
    ops = sys.modules["theano.gpuarray.basic_ops"]
    crosses = is_on_gpu(x) and x.type.context_name != op.context_name
    is_whole = x.owner and isinstance(x.owner.op, (ops.GpuContiguous, ops.GpuFromHost))
    return make_node(op, ops.gpu_contiguous(x) if crosses and not is_whole else x)


def _unless_from_volta(move_to_gpu: Callable[..., Any], *args: Any) -> Any:
    """The kernels of topk vote in branches, and so need a warp's threads to run in step."""
    on_cuda = filter(is_cuda, list(contexts().values()))
    return all(int(each.bin_id[-2:]) < _VOLTA for each in on_cuda) and move_to_gpu(*args)


def _top_on_host(op: Any, x: Any, k: Any, axis: int, index_dtype: str | None) -> Any:
    """A negative `k` asks for the smallest. Theano's own version fails from NumPy 1.23."""
    import numpy as np

    length, count = x.shape[axis], abs(int(k))
    if not 0 < count <= length:
        raise ValueError(f"topk: kth must be 1 to {length}, or its negative, not {k}.")
    places = np.arange(length - count, length) if k > 0 else np.arange(count)
    indexes = np.argpartition(x, places[0 if k > 0 else -1], axis).take(places, axis)
    values = np.take_along_axis(x, indexes, axis)
    if not op.return_indices:
        return values
    return (
        (values, indexes.astype(index_dtype)) if op.return_values else indexes.astype(index_dtype)
    )


def _one_hot(original: Callable[..., Any], y: Any, nb_class: Any, dtype: Any = None) -> Any:
    theano = sys.modules["theano"]
    if not is_following() or getattr(y, "ndim", None) != 1:
        return original(y, nb_class, dtype)
    classes = theano.tensor.arange(nb_class, dtype="int64")
    chosen = classes[y]  # which checks the bounds, and counts negative labels from the end
    return theano.tensor.eq(chosen[:, None], classes).astype(dtype or theano.config.floatX)


def _with_gpu_reductions(node: Any) -> list[Any] | None:
    """The same result from a sum or a maximum, which Theano can move to a CUDA GPU."""
    theano = sys.modules["theano"]
    tensor, op, x = theano.tensor, node.op, node.inputs[0]
    is_download = x.owner and isinstance(x.owner.op, theano.gpuarray.basic_ops.HostFromGpu)
    if not is_download or not is_cuda(x.owner.inputs[0].type.context):
        return None
    if type(op) is tensor.elemwise.Any:
        result = tensor.neq(x, 0).astype("float32").sum(op.axis) > 0
    elif type(op) is tensor.elemwise.All:
        result = tensor.eq(tensor.eq(x, 0).astype("float32").sum(op.axis), 0)
    elif type(op) is tensor.Argmax and len(op.axis) == 1 and x.dtype in ("float32", "float64"):
        result = _argmax(x, *op.axis)
    elif type(op) is tensor.nnet.SoftmaxGrad:  # only cuDNN has this one
        softmax = node.inputs[1]
        result = (x - (x * softmax).sum(-1, keepdims=True)) * softmax
    else:
        return None
    return [tensor.patternbroadcast(result, node.outputs[0].broadcastable)]


def _argmax(x: Any, axis: int) -> Any:
    """As NumPy's: the first of equals, or the first NaN."""
    theano = sys.modules["theano"]
    tensor, length = theano.tensor, x.shape[axis]
    largest = tensor.elemwise.CAReduce(theano.scalar.maximum, [axis])
    is_chosen = tensor.eq(x, tensor.shape_padaxis(largest(x), axis)) | tensor.isnan(x)
    along_axis = [0 if each == axis else "x" for each in range(x.ndim)]
    return length - largest(is_chosen * tensor.arange(length, 0, -1).dimshuffle(along_axis))
