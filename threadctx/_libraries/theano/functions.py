"""Makes Theano's functions and variables run one at a time, and binds a call to its graph's GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano.graphs import (
    all_functions,
    all_nodes,
    calls_cuda_directly,
    cells_of,
    cuda_contexts_of,
)
from threadctx._patching.patches import patch, replace, wrap
from threadctx._scope.calls import call_bound
from threadctx._scope.scope import Binding, gpu_context
from threadctx._serving.locks import AccessSet, call_with_access


@patch("theano", "calling a function or its fn", essential=True)
def guard_calls() -> None:
    """A call waits for those that use its variables or memory, and runs bound to its graph's GPU.

    Programs call `function.fn()` to skip the checks of a call, and so would skip ours.
    """
    home = sys.modules["theano.compile.function_module"]
    wrap(home.Function, "__call__", _call_as_planned)
    wrap(home.Function, "copy", _copy)
    wrap(home.FunctionMaker, "create", _create_bound)


def _copy(copy: Any, function: Any, share_memory: bool = False, *args: Any, **kwargs: Any) -> Any:
    duplicate = copy(function, share_memory, *args, **kwargs)
    if share_memory:
        duplicate._threadctx_memory = _memory_of(function)
    return duplicate


def _memory_of(function: Any) -> object:
    """Stands for the cells in which a call keeps its arguments and intermediate results."""
    return getattr(function, "_threadctx_memory", function.input_storage)


def _call_as_planned(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A function's plan has the access that its calls need, their context, and a check of them."""
    access, binding, check = getattr(args[0], "_threadctx_plan", None) or _plan(args[0])
    if check is not None:
        check(args[1:], kwargs)
    if binding is not None:
        call, args, kwargs = call_bound, (binding, call, args, kwargs), {}
    return call_with_access(access, call, *args, **kwargs) if access else call(*args, **kwargs)


@patch("theano", "reading and writing variables", essential=True)
def guard_values(kind: type) -> None:
    """They wait for the calls that change or use the variable."""
    if "zero" in vars(kind):
        wrap(kind, "zero", _write_with_access)
    if "get_value" in vars(kind):
        wrap(kind, "get_value", _read_with_access)
    if isinstance(value := vars(kind).get("value"), property):  # which set_value sets too
        replace(kind, "value", value.setter(functools.partial(_write_with_access, value.fset)))


def _create_bound(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    function = create(*args, **kwargs)
    machine = function.fn
    if isinstance(machine, sys.modules["theano.gof.vm"].VM):
        nodes = [node for node in machine.nodes if cuda_contexts_of(node.outputs)]
        direct = [node for node in nodes if calls_cuda_directly(node.op)]
        binding = gpu_context(cuda_contexts_of(direct[0].outputs)[0]) if direct else None
        cells = cells_of(function)
        is_step = any(spec.shared and spec.update is not None for spec in function.maker.inputs)
        access = AccessSet(cells.read, cells.changed) if is_step and cells.changed else None
        if access or binding:
            machine._threadctx_plan = access, binding, None
            machine.__class__ = _planned_class(machine.__class__)
    return function


@functools.cache
def _planned_class(machine_class: Any) -> type:
    def call(*args: Any, **kwargs: Any) -> Any:
        return _call_as_planned(machine_class.__call__, *args, **kwargs)

    return type(machine_class.__name__, (machine_class,), {"__call__": call, "__slots__": ()})


def _write_with_access(write: Any, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`target` is a variable or its container."""
    access = AccessSet(changes=[getattr(target, "container", target).storage], overwrites=True)
    return call_with_access(access, write, target, *args, **kwargs)


def _read_with_access(
    read: Callable[..., Any],
    variable: Any,
    borrow: bool = False,
    return_internal_type: bool = False,
) -> Any:
    if borrow and return_internal_type:  # the buffer itself, of which nothing is read yet
        return read(variable, borrow, return_internal_type)
    access = AccessSet([variable.container.storage])
    return call_with_access(access, read, variable, borrow, return_internal_type)


def access_for(
    *functions: Any, scratch: tuple[object, ...] = (), for_pool: bool = False
) -> AccessSet:
    """What calling any of `functions` needs."""
    reads, changes, private = [], [], [*scratch]
    for function in functions:
        cells = cells_of(function)
        reads += cells.read
        changes += cells.changed
        # Two functions can hold one scan op, and so one inner function.
        private += [*cells.random, *map(_memory_of, all_functions(function))]
    return AccessSet(reads, changes, private, for_pool=for_pool)


def _plan(function: Any) -> Any:
    plan = access_for(function), binding_for(function), _argument_check(function)
    return vars(function).setdefault("_threadctx_plan", plan)


def call_without_access(function: Any) -> None:
    """For a pool's copy, whose calls already have one."""
    function._threadctx_plan = None, binding_for(function), _argument_check(function)
    if plan := getattr(function.fn, "_threadctx_plan", None):
        function.fn._threadctx_plan = (None, *plan[1:])


def _argument_check(function: Any) -> Callable[..., None] | None:
    """Theano would take an array on another GPU as it is, and run kernels on that memory."""
    expected = {}
    for position, spec in enumerate(function.maker.inputs):
        if not spec.implicit:
            for context in cuda_contexts_of([spec.variable]):
                expected[position] = expected[spec.name] = context
    if not expected:
        return None

    def check(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for key, value in (*enumerate(args), *kwargs.items()):
            given = getattr(value, "context", None)
            if key in expected and type(given) is type(expected[key]) and given != expected[key]:
                found, wanted = (gpu_context(each).device for each in (given, expected[key]))
                if found != wanted:
                    raise ThreadCtxError(
                        f"Argument {key!r} is on cuda{found}, but the function takes it on "
                        f"cuda{wanted}. Move it with .transfer(context), or pass a NumPy array."
                    )

    return check


def binding_for(function: Any) -> Binding | None:
    """The context that a function needs current, or None if it has no CUDA work."""
    nodes = list(all_nodes(function))

    def by_device(chosen: list[Any]) -> dict[int | None, Binding]:
        found = cuda_contexts_of(v for node in chosen for v in node.inputs + node.outputs)
        return {gpu_context(context).device: gpu_context(context) for context in found}

    bindings = by_device(nodes)
    if len(bindings) > 1:
        direct = [node for node in nodes if calls_cuda_directly(node.op)]
        bindings = by_device(direct) or bindings
        if len(by_device(direct)) > 1:
            ops = ", ".join(sorted({type(node.op).__name__ for node in direct}))
            raise ThreadCtxError(
                f"This Theano function has ops that call CUDA directly ({ops}) on more than one "
                "GPU, and a thread can be bound to only one. Compile one function for each GPU."
            )
    return next(iter(bindings.values()), None)
