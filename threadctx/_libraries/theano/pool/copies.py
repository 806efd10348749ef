"""Makes a pool's copies, each on the GPU that it is given."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from threadctx._driver import cuda_api, graphs
from threadctx._errors import ThreadCtxError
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
from threadctx._scope.scope import Binding, gpu_context
from threadctx._scope.targets import parse_many
from threadctx._serving.locks import AccessSet, call_with_access
from threadctx._serving.replay.cache import budget_on
from threadctx._serving.spreading import assign, default_size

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


def set_up_skip_reason(function: Any, needs: Needs) -> str | None:
    """Why it cannot be replayed, whatever its graph does."""
    contexts, _, tied = needs
    if len(contexts) != 1:
        return "it does not run on one CUDA GPU"
    if tied:
        return f"{tied} must use Theano's own stream"
    if not graphs.are_supported() or len(native.streams(contexts[0].ptr)) > 1:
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
        stacklevel=6,
    )


def _gpus_for(devices: object, contexts: list[Any]) -> list[Binding] | None:
    """None for where the function is."""
    gpus = [] if devices is None else [binding.device for binding in parse_many(devices)]
    if devices is None or (not contexts and set(gpus) == {None}):
        return None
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
    return list(map(gpu_context, gpus))


class CopyMaker:
    """Checks a pool's options. Its `gpus` and `size` say which copies to make."""

    def __init__(
        self,
        functions: list[Any],
        reading: AccessSet,
        size: int | None,
        devices: object,
        private_streams: bool,
        replay: bool,
        max_memory: int | None,
    ) -> None:
        self._max_memory = max_memory
        self._functions, self._cells = functions, list(reading.reads.objects)
        self._needs = needs = needs_of(functions)
        if private_streams and needs.tied:
            raise ThreadCtxError(
                f"private_streams cannot serve a graph with {needs.tied}: solver, FFT and other "
                "such handles belong to Theano's own context. Leave private_streams off."
            )
        self._is_private = bool(needs.contexts) and not needs.tied and (private_streams or replay)
        self.skip_reasons = [
            (set_up_skip_reason(each, needs) or recordable.skip_reason(each))
            if replay
            else "replay is off"
            for each in functions
        ]
        self._home = next(filter(None, map(binding_for, functions)), None)
        self.gpus = _gpus_for(devices, needs.contexts)
        self.size = size or default_size(self.gpus, self._is_private)
        ready, missing = assign(self.gpus, self.size) if self.gpus else ([], [])
        numbers = [gpu.device for gpu in ready + missing]
        self._on_one_gpu = max(map(numbers.count, numbers), default=self.size)
        modes = {type(function.maker.mode).__name__ for function in functions}
        if "NanGuardMode" in modes and (
            self._is_private or any(map(self._is_away, ready + missing))
        ):
            raise ThreadCtxError(
                "NanGuardMode checks arrays in Theano's own context, which copies with `devices`, "
                "`private_streams` or `replay` do not use. Leave those out, or use the usual mode."
            )
        if self._is_private:
            _check_connections(self._on_one_gpu)
        self._mirrors: dict[int | None, Mirror | None] = {}
        self._siblings: dict[int | None, list[Replica]] = {}
        # The weights come first: they are the likeliest not to fit, and the easiest to give back.
        try:
            for gpu in ready:
                with self._naming_a_full_gpu(gpu):
                    self._mirror_on(gpu)
        except BaseException:
            self.release()
            raise

    def make(self, gpu: Binding | None) -> Replica:
        with self._naming_a_full_gpu(gpu or self._home):
            mirror = gpu and self._mirror_on(gpu)
            binding, needs = gpu if mirror else self._home, self._needs
            device, own_contexts, budget = binding and binding.device, None, 0
            with compile_lock, binding or nullcontext():
                if mirror or self._is_private:
                    records = None in self.skip_reasons
                    own_contexts = ReplicaContexts(
                        needs.contexts, self._is_private, mirror, needs.cudnn, records
                    )
                    caches = self._on_one_gpu * len(self._functions)
                    budget = budget_on(device or 0, caches, self._max_memory)
                else:
                    for context in needs.contexts:
                        share_stream(context)
                replica = Replica(self._functions, own_contexts, self.skip_reasons, device, budget)
        replica.siblings = self._siblings.setdefault(device, [])
        replica.siblings.append(replica)
        return replica

    def _is_away(self, gpu: Binding) -> bool:
        return gpu.device != gpu_context(self._needs.contexts[0]).device

    def _mirror_on(self, gpu: Binding) -> Mirror | None:
        if gpu.device not in self._mirrors and self._is_away(gpu):
            arguments = gpu.device, self._needs.contexts[0], self._cells
            self._mirrors[gpu.device] = call_with_access(AccessSet(self._cells), Mirror, *arguments)
        return self._mirrors.get(gpu.device)

    def memory(self) -> dict[int, int]:
        """The recordings' bytes on each GPU."""
        copies = {gpu: [*each] for gpu, each in self._siblings.copy().items() if gpu is not None}
        return {gpu: sum(map(Replica.memory, each)) for gpu, each in copies.items()}

    def release(self) -> None:
        """The copies and their weights can then be collected."""
        self._mirrors.clear()
        while self._siblings:
            self._siblings.popitem()[1].clear()

    @contextmanager
    def _naming_a_full_gpu(self, gpu: Binding | None) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            release_frames(error)  # they hold what was made so far
            if gpu is None or gpu.device is None or not isinstance(error, gpu_refusals()):
                raise
            raise cannot_serve(gpu.device, error) from error
