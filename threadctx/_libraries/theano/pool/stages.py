"""Cuts a compiled function in three, so that its GPU work can be recorded apart from the host's.

A training step counts iterations, works out a learning rate and adds up metrics on the host. What
leads to an upload runs before the recording, and what follows from downloads runs after it. The
ops are those of the optimised graph, so nothing is optimised again.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from threadctx._libraries.theano.functions import call_without_access
from threadctx._libraries.theano.graphs import is_on_gpu
from threadctx._libraries.theano.pool import recordable, safe_ops
from threadctx._libraries.theano.pool.rewrites import rewritten, varying_in


class Stages:
    """Make it with the compile lock held, and call it under a lock of the function's variables.

    `middle` has all the GPU's work. It is a Theano function whose only variables are on the GPU.
    """

    def __init__(self, function: Any) -> None:
        import theano

        maker, graph = function.maker, function.maker.fgraph
        specs = dict(zip(graph.inputs, maker.inputs))
        given = [each for each, spec in specs.items() if not spec.implicit]
        held = [each for each, spec in specs.items() if spec.implicit and not is_on_gpu(each)]
        with theano.change_flags(compute_test_value="off"):
            outputs, count = rewritten(graph), len(maker.outputs)
        updates = dict(zip((v for v in specs if specs[v].update is not None), outputs[count:]))
        host_updates = {each: new for each, new in updates.items() if each in held}
        ends = [*outputs[:count], *host_updates.values()]

        inputs = [*given, *held]
        uploads, crossings = _computed_uploads(outputs, inputs), _crossings(ends, inputs)
        real = {each: spec.variable for each, spec in specs.items() if each not in inputs}
        on_gpu = {real[each]: new for each, new in updates.items() if each in real}
        link = partial(
            theano.function,
            mode=theano.Mode(maker.mode.linker, optimizer=None),
            no_default_updates=True,
            accept_inplace=True,
            on_unused_input="ignore",
        )
        with theano.change_flags(compute_test_value="off"):
            self._before = _host_stage(link, inputs, uploads)
            self._after = _host_stage(link, [*inputs, *crossings], ends)
            fresh, fed = _fresh(inputs), _fresh(uploads)
            results = _cloned([*crossings, *on_gpu.values()], fresh | real, fed)
            needed = set(theano.gof.graph.inputs(results))
            self._passed = [at for at, each in enumerate(inputs) if fresh[each] in needed]
            self.middle = link(
                [*(fresh[inputs[at]] for at in self._passed), *fed.values()],
                results[: len(crossings)],
                updates=list(zip(on_gpu, results[len(crossings) :])),
            )

        containers = dict(zip(graph.inputs, function.input_storage))
        self._given = [containers[each] for each in given]
        self._held = [containers[each].storage for each in held]
        self._updated = [containers[each].storage for each in host_updates]
        self._count = count

    def values_for(self, args: Sequence[Any]) -> list[Any]:
        """The arguments as Theano would convert them, and then the host's variables."""
        if len(args) != len(self._given):
            raise TypeError(f"It takes {len(self._given)} arguments, not {len(args)}.")
        pairs = zip(self._given, args)
        converted = [c.type.filter(arg, c.strict, c.allow_downcast) for c, arg in pairs]
        return converted + [cell[0] for cell in self._held]

    def before(self, values: list[Any]) -> list[Any]:
        """The arguments for `middle`."""
        return [*(values[at] for at in self._passed), *self._before(*values)]

    def after(self, values: list[Any], crossings: list[Any]) -> list[Any]:
        """Updates the host's variables from the results of `middle`, and returns the outputs."""
        ends = self._after(*values, *crossings)
        for cell, value in zip(self._updated, ends[self._count :]):
            cell[0] = value
        return list(ends[: self._count])


def _is_plain_host_work(node: Any) -> bool:
    is_array = sys.modules["theano.tensor"].TensorType, sys.modules["theano.scalar"].Scalar
    variables = *node.inputs, *node.outputs
    return safe_ops.is_safe(node) and all(isinstance(each.type, is_array) for each in variables)


def _computed_uploads(outputs: list[Any], inputs: list[Any]) -> list[Any]:
    """What the host computes by itself from the values of `inputs`, and then uploads."""
    nodes, ready = sys.modules["theano.gof.graph"].io_toposort([], outputs), set(inputs)
    for node in nodes:
        if _is_plain_host_work(node) and all(v in ready or v.owner is None for v in node.inputs):
            ready.update(node.outputs)
    computed = ready.intersection(varying_in(nodes, inputs)).difference(inputs)
    uploaded = (node.inputs[0] for node in nodes if recordable.is_upload(node))
    return [each for each in dict.fromkeys(uploaded) if each in computed]


def _crossings(ends: list[Any], inputs: list[Any]) -> list[Any]:
    """What the host needs from the GPU's part in order to finish `ends`."""
    seen, found, unvisited = set(inputs), [], list(ends)
    while unvisited:
        if (variable := unvisited.pop()) not in seen:
            seen.add(variable)
            if variable.owner is not None and _is_plain_host_work(variable.owner):
                unvisited += variable.owner.inputs
            elif variable.owner is not None:
                found.append(variable)
    return found


def _cloned(ends: list[Any], starts: dict[Any, Any], uploaded: dict[Any, Any]) -> list[Any]:
    """The graph from `starts`, replaced by their values. Uploads are replaced from `uploaded`."""
    theano, new = sys.modules["theano"], dict(starts)
    for node in theano.gof.graph.io_toposort(list(starts), ends):
        inputs = [new.get(each, each) for each in node.inputs]
        if recordable.is_upload(node):
            inputs = [uploaded.get(node.inputs[0], inputs[0])]
        # The stages change the order of the host's ops, so none may overwrite what another reads.
        for at in {at for each in getattr(node.op, "destroy_map", {}).values() for at in each}:
            if not is_on_gpu(inputs[at]):
                inputs[at] = theano.compile.ops.deep_copy_op(inputs[at])
        for old, output in zip(node.outputs, node.clone_with_new_inputs(inputs).outputs):
            new.setdefault(old, output)
    return [new.get(each, each) for each in ends]


def _fresh(variables: list[Any]) -> dict[Any, Any]:
    return {each: each.type() for each in variables}


def _host_stage(link: Callable[..., Any], inputs: list[Any], outputs: list[Any]) -> Any:
    fresh = _fresh(inputs)
    stage = link(list(fresh.values()), _cloned(outputs, fresh, {}))
    stage.trust_input = True
    call_without_access(stage)
    return stage
