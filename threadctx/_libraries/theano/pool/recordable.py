"""Decides from a function's graph whether a recording of one call can stand for others.

A recording repeats the GPU's work, with whatever the host worked out baked in. That is right if
the host's part depends only on shapes and on values that the recording is keyed on.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import filterfalse
from typing import Any

from threadctx._driver import graphs
from threadctx._libraries.theano import native
from threadctx._libraries.theano.graphs import all_nodes, inner_functions, is_on_gpu
from threadctx._libraries.theano.pool import safe_ops
from threadctx._libraries.theano.pool.replica_contexts import Needs


class OpReason(str):
    """A reason that names an op."""

    op: str


def blame(op: str, text: str, where: str = "") -> OpReason:
    reason = OpReason(text.format(op) + where)
    reason.op = op
    return reason


def set_up_skip_reason(function: Any, needs: Needs) -> str | None:
    """Why it cannot be replayed, whatever its graph does."""
    if len(needs.contexts) != 1:
        return "it does not run on one CUDA GPU"
    if needs.tied:
        return f"{needs.tied} must use Theano's own stream"
    if not graphs.are_supported() or len(native.streams(needs.contexts[0].ptr)) > 1:
        return "it needs CUDA 11.4 or later, and gpuarray.single_stream=True"
    if not hasattr(function.fn, "storage_map"):
        return "it needs one of Theano's usual linkers, such as cvm"
    return "its mode checks each op" if getattr(function.maker.linker, "callback", None) else None


def skip_reason(function: Any) -> str | None:
    """Why no call of `function` can be replayed, or None."""
    return next(_skip_reasons(function), None)


def _skip_reasons(function: Any) -> Iterator[str]:
    maker, tensor_type = function.maker, sys.modules["theano.tensor"].TensorType
    for spec in maker.inputs:
        if is_on_gpu(spec.variable):
            if not spec.implicit:
                yield "it takes an array that is on the GPU"
        elif spec.update is not None:
            yield "it updates a variable on the host"
        elif type(spec.variable.type) is not tensor_type:
            yield "it takes something other than a dense array"
    if any(type(spec.variable.type) is not tensor_type for spec in maker.outputs):
        yield "it returns something other than an array on the host"
    for node in all_nodes(function):
        for op in safe_ops.impure_scalar_ops(node.op) if safe_ops.is_safe(node) else [node.op]:
            yield blame(type(op).__name__, "{} is not known to be safe to record")
        if _reads_gpu_data(node) and not _is_final_download(node, maker.fgraph):
            reader = type(_host_reader(node).op).__name__
            yield blame(reader, "the host computes {} with a result of the GPU")


def _host_reader(node: Any) -> Any:
    """For a download, the first node that uses its values. Otherwise the node itself."""
    clients = node.outputs[0].clients if is_download(node.outputs[0]) else ()
    users = (user for user, _ in clients if user != "output")
    return next(filterfalse(needs_only_shapes, users), node)


def _reads_gpu_data(node: Any) -> bool:
    # A branch passes values through, and the nodes of an inner function answer for themselves.
    if needs_only_shapes(node) or type(node.op).__name__ == "IfElse" or inner_functions(node.op):
        return False
    return any(map(is_on_gpu, node.inputs)) and not all(map(is_on_gpu, node.outputs))


def needs_only_shapes(node: Any) -> bool:
    ops = sys.modules["theano.compile.ops"]
    return node != "output" and isinstance(node.op, (ops.Shape, ops.Shape_i))


def _is_final_download(node: Any, fgraph: Any) -> bool:
    return (
        is_download(node.outputs[0])
        and node in fgraph.apply_nodes
        and all(user == "output" or needs_only_shapes(user) for user, _ in node.outputs[0].clients)
    )


def is_download(variable: Any) -> bool:
    download = sys.modules["theano.gpuarray.basic_ops"].HostFromGpu
    return variable.owner is not None and isinstance(variable.owner.op, download)


def is_upload(node: Any) -> bool:
    return isinstance(node.op, sys.modules["theano.gpuarray.basic_ops"].GpuFromHost)


def is_only_uploaded(variable: Any) -> bool:
    """Whether the host never looks at the values in this input."""
    return all(
        user != "output" and (needs_only_shapes(user) or is_upload(user))
        for user, _ in variable.clients
    )


def checks_indexes(function: Any) -> bool:
    return any("Advanced" in type(node.op).__name__ for node in all_nodes(function))
