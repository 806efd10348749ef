"""Makes a pool's copies, each on the GPU that it is given."""

from __future__ import annotations

import functools
import gc
import os
import warnings
from collections import Counter, defaultdict
from contextlib import nullcontext
from typing import Any, NamedTuple, Optional

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError
from threadctx._gpus.free_memory import parse_size
from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.functions import binding_for
from threadctx._libraries.theano.pool import recordable
from threadctx._libraries.theano.pool.memory import naming_a_full_gpu
from threadctx._libraries.theano.pool.mirror import Mirror
from threadctx._libraries.theano.pool.replica import Replica
from threadctx._libraries.theano.pool.replica_contexts import ReplicaContexts, needs_of
from threadctx._scope.scope import Binding, gpu_context
from threadctx._scope.targets import parse_many
from threadctx._serving.backend import Backend
from threadctx._serving.locks import AccessSet, call_with_access
from threadctx._serving.pool import whole_number
from threadctx._serving.replay.cache import budget_on, replay_stats
from threadctx._serving.spreading import assign, default_size

_DEFAULT_CONNECTIONS = 8


class Options(NamedTuple):
    size: int | None
    devices: object
    private_streams: bool
    replay: bool
    max_batch_size: int | None
    max_waiting: int | None
    queue_timeout: float | None
    max_memory: int | str | None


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
        stacklevel=7,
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


class CopyMaker(Backend):
    """Checks a pool's options. Its `gpus` and `size` say which copies to make."""

    reading: AccessSet

    def __init__(self, functions: list[Any], reading: AccessSet, options: Options) -> None:
        self._functions, self.reading = functions, reading
        self._max_memory = None if options.max_memory is None else parse_size(options.max_memory)
        self._needs = needs = needs_of(functions)
        if options.private_streams and needs.tied:
            raise ThreadCtxError(
                f"private_streams cannot serve a graph with {needs.tied}: solver, FFT and other "
                "such handles belong to Theano's own context. Leave private_streams off."
            )
        wants_streams = options.private_streams or options.replay
        self._is_private = bool(needs.contexts) and not needs.tied and wants_streams
        self._skip_reasons = [
            (recordable.set_up_skip_reason(each, needs) or recordable.skip_reason(each))
            if options.replay
            else "replay is off"
            for each in functions
        ]
        self._home = next(filter(None, map(binding_for, functions)), None)
        self.gpus = _gpus_for(options.devices, needs.contexts)
        size = whole_number("size", options.size, 1)
        self.size = size or default_size(self.gpus, self._is_private)
        self._ready, missing = assign(self.gpus, self.size) if self.gpus else ([], [])
        numbers = Counter(gpu.device for gpu in self._ready + missing)
        self._on_one_gpu = max(numbers.values(), default=self.size)
        at_home = {gpu_context(context).device for context in needs.contexts}
        self._away = {gpu.device for gpu in self.gpus or ()} - at_home
        modes = {type(function.maker.mode).__name__ for function in functions}
        if "NanGuardMode" in modes and (self._is_private or numbers.keys() - at_home):
            raise ThreadCtxError(
                "NanGuardMode checks arrays in Theano's own context, which copies with `devices`, "
                "`private_streams` or `replay` do not use. Leave those out, or use the usual mode."
            )
        if self._is_private:
            _check_connections(self._on_one_gpu)
        self._mirrors: dict[int | None, Mirror] = {}
        self._copies: dict[int | None, list[Replica]] = defaultdict(list)
        self.real_calls = Counter[Optional[str]]()  # those that use the real variables
        self._counts: list[dict[str | None, int]] = [self.real_calls]

    def make(self, gpu: Binding | None) -> Replica:
        # All the weights come first: they are the likeliest not to fit, and the easiest to free.
        for each in filter(None, [*self._ready, gpu]):
            self._make_mirror(each.device)
        mirror = self._mirrors.get(gpu and gpu.device)
        binding = gpu if mirror else self._home
        device = binding and binding.device
        with naming_a_full_gpu(device), compile_lock, binding or nullcontext():
            records, caches = None in self._skip_reasons, self._on_one_gpu * len(self._functions)
            contexts = ReplicaContexts(self._needs, self._is_private, mirror, records)
            budget = budget_on(device or 0, caches, self._max_memory) if records else 0
            siblings = self._copies[device]
            replica = Replica(self._functions, contexts, self._skip_reasons, budget, siblings)
        siblings.append(replica)
        self._counts.append(replica.counts)
        return replica

    def _make_mirror(self, device: int | None) -> None:
        if device in self._away and device not in self._mirrors:
            cells = self.reading.reads.objects
            with naming_a_full_gpu(device):
                self._mirrors[device] = call_with_access(
                    AccessSet(cells), Mirror, device, self._needs.contexts[0], cells
                )

    def device_of(self, replica: Replica) -> int | None:
        return replica.mirror.device if replica.mirror else self._home and self._home.device

    def stats(self) -> dict[str, Any]:
        copies = {gpu: [*each] for gpu, each in [*self._copies.items()] if gpu is not None}
        memory = {gpu: sum(map(Replica.memory, each)) for gpu, each in copies.items()}
        return replay_stats(self._counts) | {"memory": memory}

    def free(self, replicas: list[Replica]) -> None:
        has_memory = any(replica.contexts.originals for replica in replicas)
        replicas.clear()
        self._ready.clear()
        self._mirrors.clear()
        while self._copies:
            self._copies.popitem()[1].clear()
        # Theano's functions are full of cycles, and each round lets go of more.
        for _ in range(4 * has_memory):
            if not gc.collect():
                break
