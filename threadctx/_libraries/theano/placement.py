"""Puts new variables on the scope's GPU, and keeps each function on the GPU of its variables."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano import names
from threadctx._libraries.theano.graphs import (
    contexts,
    cuda_contexts_of,
    inner_functions,
    is_cuda,
    is_on_gpu,
)
from threadctx._libraries.theano.locking import call_with
from threadctx._libraries.theano.names import Name
from threadctx._patching.patches import patch, wrap
from threadctx._scope import entries
from threadctx._scope.scope import gpu_context

# The context of the model or function that is being worked on. It comes before the scope's.
home: ContextVar[Name] = ContextVar("threadctx home")


def is_following() -> bool:
    """Whether Theano puts new variables on CUDA GPUs at all, and should ask the scope which."""
    back_end = sys.modules.get("theano.gpuarray")
    constructors = sys.modules["theano.compile"].shared.constructors
    is_on_gpus = getattr(back_end, "gpuarray_shared_constructor", None) in constructors
    return is_on_gpus and any(map(is_cuda, list(contexts().values())))


def current_name() -> Name:
    """Where a new variable belongs. Its context is started if need be."""
    try:
        return home.get()
    except LookupError:
        device = entries.bound_device()
    return names.name_on(device) if device >= 0 and is_following() else None


def names_among(variables: Iterable[Any]) -> list[Name]:
    return list(dict.fromkeys(each.type.context_name for each in variables if is_on_gpu(each)))


@patch("theano", "shared, and compiling for the GPU", essential=True)
def place_work() -> None:
    """Variables go on the scope's GPU, and a function stays on the GPU of its variables."""
    back_end, ops = sys.modules["theano.gpuarray.type"], sys.modules["theano.gpuarray.basic_ops"]
    original = back_end.gpuarray_shared_constructor
    placing = wrap(back_end, "gpuarray_shared_constructor", _construct)
    constructors = sys.modules["theano.compile"].shared.constructors
    constructors[:] = [placing if each is original else each for each in constructors]
    # Theano's optimiser asks for the default context whenever a node has no input on a GPU.
    named = "GpuArrayType GpuFromHost GpuToGpu GpuAlloc GpuAllocEmpty GpuEye GpuTri"
    for class_name in vars(ops).keys() & named.split():
        wrap(getattr(ops, class_name), "__init__", _name_the_default)
    wrap(sys.modules["theano.compile.function_module"], "orig_function", _compile_at_home)
    wrap(sys.modules["theano.gpuarray.opt"].GraphToGPU, "apply", _move_if_there_is_a_gpu)


def _construct(construct: Callable[..., Any], value: Any, *args: Any, **options: Any) -> Any:
    back_end = sys.modules["theano.gpuarray.type"]
    if "target" not in options and len(args) < 6:
        name = None
        if isinstance(value, back_end.gpuarray.GpuArray):  # it stays where it is
            name = next((n for n, c in list(contexts().items()) if c == value.context), None)
            name = None if contexts().get(None) == value.context else name
        elif isinstance(value, back_end.np.ndarray) and back_end.move_to_gpu(value):
            name = current_name()
        if name is not None:
            options["target"] = name
    return construct(value, *args, **options)


def _name_the_default(init: Callable[..., None], thing: Any, /, *args: Any, **kwargs: Any) -> None:
    init(thing, *args, **kwargs)
    if thing.context_name is None:
        thing.context_name = names.default_means.get()


def _move_if_there_is_a_gpu(apply: Callable[..., Any], optimizer: Any, fgraph: Any) -> Any:
    if None in contexts() or names_among(fgraph.inputs):
        return apply(optimizer, fgraph)
    return optimizer, 0.0, {}, {}, {}  # Theano would log an error, and then do the same


def _compile_at_home(
    compile_function: Callable[..., Any], inputs: Any, outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if not contexts():
        return compile_function(inputs, outputs, *args, **kwargs)
    found = names_among(_variables_of(inputs, outputs))
    name = None if None in found else found[0] if found else current_name()
    as_default = call_with, names.default_means, name, compile_function
    context = contexts().get(name) if cuda_api.initialized_here() else None
    with gpu_context(context or "cpu"):  # folding constants runs ops
        function = call_with(home, name, *as_default, inputs, outputs, *args, **kwargs)
    if len(found) > 1:
        _refuse_ops_on_two_gpus(function)
    return function


def _variables_of(inputs: Any, outputs: Any) -> list[Any]:
    theano = sys.modules["theano"]
    specs = [*inputs, *(outputs if isinstance(outputs, (list, tuple)) else [outputs])]
    ends = [getattr(spec, "variable", spec) for spec in specs]
    ends += [getattr(spec, "update", None) for spec in inputs if isinstance(spec, theano.In)]
    ends = [end for end in ends if isinstance(end, theano.Variable)]
    return [*ends, *theano.gof.graph.ancestors(ends)]


def _refuse_ops_on_two_gpus(function: Any) -> None:
    transfer = sys.modules["theano.gpuarray.basic_ops"].GpuToGpu
    for node in function.maker.fgraph.apply_nodes:
        gpus = {gpu_context(each).device for each in cuda_contexts_of(node.inputs + node.outputs)}
        if len(gpus) > 1 and not isinstance(node.op, transfer) and not inner_functions(node.op):
            raise ThreadCtxError(
                f"Theano has given {node.op} arrays on GPUs {sorted(gpus, key=str)}, which it "
                "cannot mix. Make the variables in one scope, or move one with .transfer(name)."
            )
