"""Makes a pool's copies, and spreads them over its GPUs."""

from __future__ import annotations

import functools
import gc
import os
import warnings
from contextlib import nullcontext
from typing import Any, NamedTuple

from threadctx._core import cuda_api
from threadctx._core.errors import ThreadCtxError
from threadctx._core.scope import gpu_context
from threadctx._libraries.theano import native
from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.functions import binding_for
from threadctx._libraries.theano.graphs import (
    all_nodes,
    calls_cuda_directly,
    cuda_contexts_of,
    is_cudnn,
)
from threadctx._libraries.theano.pool import recordable
from threadctx._libraries.theano.pool.memory import cannot_serve, gpu_refusals, release_frames
from threadctx._libraries.theano.pool.mirror import Mirror
from threadctx._libraries.theano.pool.replica import Replica
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts, share_stream
from threadctx._scopes.targets import parse_many
from threadctx._serving.access import AccessSet, call_with_access
from threadctx._serving.admission import SHARE_FOR_RECORDINGS
from threadctx._serving.lending import Lender
from threadctx._workers.dealing import RoundRobin

_DEFAULT_CONNECTIONS = 8


class Needs(NamedTuple):
    contexts: list[Any]  # of CUDA
    cudnn: bool
    tied: str  # the names of the ops that work only in Theano's own context


def needs_of(functions: list[Any]) -> Needs:
    nodes = [node for function in functions for node in all_nodes(function)]
    variables = [variable for node in nodes for variable in node.inputs + node.outputs]
    variables += [variable for function in functions for variable in function.maker.fgraph.inputs]
    contexts = cuda_contexts_of(variables)
    direct = [node.op for node in nodes if contexts and calls_cuda_directly(node.op)]
    tied = ", ".join(sorted({type(op).__name__ for op in direct if not is_cudnn(op)}))
    return Needs(contexts, bool(direct), tied)


def make_lender(
    functions: list[Any],
    reading: AccessSet,
    size: int,
    devices: object,
    private_streams: bool,
    replay: bool,
) -> Lender:
    contexts, needs_cudnn, tied = needs = needs_of(functions)
    if private_streams and tied:
        raise ThreadCtxError(
            f"private_streams cannot serve a graph with {tied}: solver, FFT and other such handles "
            "belong to Theano's own context. Leave private_streams off."
        )
    private = bool(contexts) and not tied and (private_streams or replay)
    obstacles = [
        (obstacle_in_set_up(each, needs) or recordable.obstacle(each))
        if replay
        else "replay is off"
        for each in functions
    ]
    gpus = _deal(devices, size, contexts)
    modes = {type(function.maker.mode).__name__ for function in functions}
    if "NanGuardMode" in modes and (private or set(gpus) != {None}):
        raise ThreadCtxError(
            "NanGuardMode checks arrays in Theano's own context, which copies with `devices`, "
            "`private_streams` or `replay` do not use. Leave those out, or use the usual mode."
        )
    if private:
        _check_connections(max(map(gpus.count, gpus)))
    budget = recording_budget(contexts, max(map(gpus.count, gpus)) * len(functions))
    builder = _Builder(functions, contexts, private, needs_cudnn, obstacles, budget)
    replicas = builder.build(gpus, reading)
    for replica, own in zip(replicas, gpus):
        replica.siblings = [each for each, gpu in zip(replicas, gpus) if gpu == own]
    one_stream = len(contexts) == 1 and not private and len(set(gpus)) == 1
    return Lender(replicas, gpus, reading, one_stream)


def recording_budget(contexts: list[Any], sharers: int) -> int:
    """The bytes for one function's recordings on one copy."""
    return int(contexts[0].total_gmem * SHARE_FOR_RECORDINGS / sharers) if contexts else 0


def obstacle_in_set_up(function: Any, needs: Needs) -> str | None:
    """Why it cannot be replayed, whatever its graph does."""
    contexts, _, tied = needs
    if len(contexts) != 1:
        return "it does not run on one CUDA GPU"
    if tied:
        return f"{tied} must use Theano's own stream"
    if not native.can_record() or len(native.streams(contexts[0].ptr)) > 1:
        return "it needs CUDA 11.4 or later, and gpuarray.single_stream=True"
    if not hasattr(function.fn, "storage_map"):
        return "it needs one of Theano's usual linkers, such as cvm"
    if _checks_each_op(function):
        return "its mode checks each op"
    return None


def _checks_each_op(function: Any) -> bool:
    return bool(getattr(function.maker.linker, "callback", None))


def _check_connections(streams: int) -> None:
    setting = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip()
    limit = int(setting) if setting.isdecimal() else _DEFAULT_CONNECTIONS
    if limit < min(streams, 32):
        _say_once(limit)


@functools.cache
def _say_once(limit: int) -> None:
    warnings.warn(
        f"Only {limit} of this pool's streams can work on a GPU at once. For more, set "
        "CUDA_DEVICE_MAX_CONNECTIONS=32 before CUDA starts.",
        RuntimeWarning,
        stacklevel=5,
    )


def _deal(devices: object, size: int, contexts: list[Any]) -> list[int | None]:
    """The GPU of each copy; None for where the function is."""
    if devices is None:
        return [None] * size
    gpus = [binding.device for binding in parse_many(devices)]
    if not contexts and set(gpus) == {None}:
        return [None] * size
    if None in gpus:
        raise ThreadCtxError(
            "A pool cannot have copies on the CPU and on a GPU. Leave 'cpu' out of `devices`."
        )
    if len(contexts) != 1:
        raise ThreadCtxError(
            f"`devices` needs a function on one CUDA GPU, but this one uses {len(contexts)}. Call "
            "threadctx.integrations.theano.use('cuda0') first and make all its variables in one "
            "scope, or leave `devices` out."
        )
    for gpu in filter(None, gpus):
        cuda_api.primary_is_active(gpu)  # raises for a GPU that does not exist
    dealer, home = RoundRobin(list(map(gpu_context, gpus))), gpu_context(contexts[0]).device
    dealt = (dealer.working(dealer.deal()).device for _ in range(size))
    return [None if gpu == home else gpu for gpu in dealt]


class _Builder:
    def __init__(
        self,
        functions: list[Any],
        contexts: list[Any],
        private: bool,
        needs_cudnn: bool,
        obstacles: list[str | None],
        budget: int,
    ) -> None:
        self._needs_cudnn, self._obstacles, self._budget = needs_cudnn, obstacles, budget
        self._functions, self._contexts, self._private = functions, contexts, private
        self._binding = next(filter(None, map(binding_for, functions)), None)
        self._working_on = self._binding.device if self._binding else None

    def build(self, gpus: list[int | None], reading: AccessSet) -> list[Replica]:
        try:
            return self._build(gpus, reading)
        except Exception as error:
            release_frames(error)  # they hold what was made so far
            gc.collect()
            if self._working_on is None or not isinstance(error, gpu_refusals()):
                raise
            raise cannot_serve(self._working_on, error) from error

    def _build(self, gpus: list[int | None], reading: AccessSet) -> list[Replica]:
        # The weights come first: they are the likeliest not to fit, and the easiest to give back.
        mirrors: dict[int | None, Mirror] = {}
        cells = list(reading.reads.objects)
        for gpu in dict.fromkeys(gpus):
            if gpu is not None:
                self._working_on = gpu
                mirrors[gpu] = call_with_access(
                    AccessSet(cells), Mirror, gpu, self._contexts[0], cells
                )
        with compile_lock:
            return [self._replica(mirrors.get(gpu)) for gpu in gpus]

    def _replica(self, mirror: Mirror | None) -> Replica:
        binding = gpu_context(mirror.device) if mirror else self._binding
        self._working_on = binding.device if binding else None
        own_contexts, records = None, None in self._obstacles
        with binding or nullcontext():
            if mirror or self._private:
                own_contexts = ReplicaContexts(
                    self._contexts, self._private, mirror, self._needs_cudnn, records
                )
            else:
                for context in self._contexts:
                    share_stream(context)
            device = self._working_on
            return Replica(self._functions, own_contexts, self._obstacles, device, self._budget)
