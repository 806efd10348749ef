"""PyTorch's side of the serving pool: each batch goes to a recording, or to the module."""

from __future__ import annotations

import gc
import traceback
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Optional

import torch

from threadctx._driver import streams
from threadctx._errors import ThreadCtxError
from threadctx._libraries.torch import eager, recording
from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.device_module import NOT_TRACED_YET, DeviceModule
from threadctx._libraries.torch.recording import GraphRecorder, Recording
from threadctx._libraries.torch.snapshots import compiled_parts
from threadctx._libraries.torch.tracing import where_raised
from threadctx._libraries.torch.weight_sync import WeightSync
from threadctx._scope.scope import Binding, gpu_context
from threadctx._serving.backend import Backend, NotJoined, padded
from threadctx._serving.locks import AccessSet, ChangeTracker, call_with_access
from threadctx._serving.replay.cache import (
    BEING_RECORDED,
    GraphCache,
    NotRecorded,
    budget_on,
    replay_stats,
)
from threadctx._serving.replay.policy import Action, Purpose, Safety

_Outcome = tuple[list[Any], Optional[str]]  # the results, and why they were not replayed

_MAX_CALLS_TO_WARM = 6
# A worker takes about as long to copy a row of this many bytes as the GPU takes to use it.
_LARGE_ROW = 128 << 10


def home_of(module: Any) -> Any:
    found = {tensor.device for tensor in chain(module.parameters(), module.buffers())}
    gpus = found - {torch.device("cpu")}
    if len(gpus) > 1 or any(device.type != "cuda" for device in gpus):
        raise ThreadCtxError(
            f"ModelPool serves a model that is on one GPU or on the CPU, and this one is on "
            f"{', '.join(sorted(map(str, found)))}. Move it, or serve it with ReplicaPool."
        )
    return gpus.pop() if gpus else torch.device("cpu")


def servable(module: Any, replay: bool) -> Any:
    """torch.compile's own CUDA graphs give wrong answers from threads, so ours take their place."""
    if (replay or _has_own_graphs(module)) and "_orig_mod" in module._modules:
        module = module._orig_mod
    if any(map(_has_own_graphs, module.modules())):
        raise ThreadCtxError(
            "Part of this model is compiled with torch.compile's CUDA graphs, as in "
            "mode='reduce-overhead', which give wrong answers from threads. Leave that mode out, "
            "and give replay=True."
        )
    return module


def _has_own_graphs(module: Any) -> bool:
    configs = (part.get_compiler_config() or {} for part in compiled_parts(module))
    return any(config.get("triton.cudagraphs") for config in configs)


class Replica:
    def __init__(self, placed: DeviceModule) -> None:
        self.placed, self.epoch = placed, placed.epoch
        self.cache: GraphCache[Recording] = GraphCache(0)
        self.recorder: GraphRecorder | None = None
        self.counts = defaultdict[Optional[str], int](int)  # of calls, by why not replayed

    def larger_recording(self, layout: Hashable, size: int, most: int) -> Recording | None:
        """More padding costs less than an eager call."""
        found = (self.cache.find((layout, rows)) for rows in range(size, most + 1))
        return next(filter(None, found), None)

    def drop_stale_recordings(self) -> None:
        if self.epoch != self.placed.epoch:
            self.cache.keep_newest(0)
            self.recorder, self.epoch = None, self.placed.epoch


class TorchBackend(Backend):
    needs_row_check = True

    def __init__(
        self,
        module: Any,
        home: Any,
        device_type: str,
        replay: bool,
        max_batch_size: int,
        spreads: bool,
    ) -> None:
        self._module, self._home, self._max_batch_size = module, home, max_batch_size
        self._skip_reason = recording.skip_reason(device_type) if replay else "replay is off"
        self.pads = not self._skip_reason
        self._traces = self.pads or max_batch_size > 1 or spreads
        self.prepare = partial(TorchCall, device_type)  # type: ignore[method-assign]
        weights, copies = [None], [None]  # they stand for what an update and a refresh change
        self.reading = AccessSet([weights], for_pool=True)
        self.updating = AccessSet((), [weights], for_pool=True, overwrites=True)
        self._using_copies = AccessSet([copies])
        self._refreshing = AccessSet([weights], [copies], for_pool=True)
        self._dirty, self._updates = ChangeTracker([weights]), 0
        self._weight_sync, self._placed = WeightSync(module, home), list[DeviceModule]()
        self._replicas: list[Replica] = []
        self._counts: list[dict[str | None, int]] = []

    @property
    def version(self) -> int:  # type: ignore[override]
        return self._updates + sum(placed.epoch for placed in self._placed)

    def make(self, gpu: Binding | None) -> Replica:
        device = self._home
        if gpu is not None:
            device = torch.device("cpu") if gpu.device is None else torch.device("cuda", gpu.device)
        placed = next((each for each in self._placed if each.device == device), None)
        if placed is None and device == self._home:
            self._placed.insert(
                0, placed := DeviceModule(self._module, device, for_replay=self.pads)
            )
        elif placed is None:
            add = partial(self._weight_sync.add, device, for_replay=self.pads)
            self._placed.append(placed := call_with_access(self._refreshing, add))
        self._replicas.append(replica := Replica(placed))
        self._counts.append(replica.counts)
        return replica

    def device_of(self, replica: Replica) -> int | None:
        return replica.placed.device.index  # type: ignore[no-any-return]

    def run(self, replica: Replica, calls: Sequence[TorchCall]) -> list[Any]:
        results, reason = self._run_fresh(replica, calls, Purpose.SERVE)
        replica.counts[reason] += len(calls)
        return results

    def rerun(self, replica: Replica, calls: Sequence[TorchCall]) -> list[Any]:
        return self._run_fresh(replica, calls, Purpose.CHECK)[0]

    def warm_up(self, replica: Replica, calls: Sequence[TorchCall]) -> None:
        """A model that has state or effects is called as seldom as can be."""
        for _ in range(_MAX_CALLS_TO_WARM):
            placed, reason = replica.placed, self._run_fresh(replica, calls, Purpose.WARM_UP)[1]
            is_learning = self._traces and not placed.is_pure and placed.is_worth_tracing()
            if reason != NOT_TRACED_YET and not is_learning:
                return

    def _run_fresh(
        self, replica: Replica, calls: Sequence[TorchCall], purpose: Purpose
    ) -> _Outcome:
        outcome = call_with_access(self._using_copies, self._run, replica, calls, purpose, False)
        while outcome is None:
            call_with_access(self._refreshing, self._refresh)
            # Take the copies as they are now: a training thread may make them stale at any moment.
            outcome = call_with_access(self._using_copies, self._run, replica, calls, purpose, True)
        return outcome

    def _refresh(self) -> None:
        is_updated = self._dirty.any
        for placed in self._placed:
            placed.notice_changes()
        has_copies = any(placed.module is not self._module for placed in self._placed)
        if has_copies and (is_updated or self._weight_sync.is_stale()):
            self._weight_sync.refresh()
        if is_updated:
            self._updates += 1
            self._dirty.clear()
        for placed in self._placed if is_updated else ():
            placed.notice_update()
        for replica in self._replicas:  # or idle ones would keep old weights alive
            replica.drop_stale_recordings()

    def _run(
        self, replica: Replica, calls: Sequence[TorchCall], purpose: Purpose, is_fresh: bool
    ) -> _Outcome | None:
        """None if the copies must be refreshed first."""
        # A model with state has it in one place.
        placed, call = replica.placed if self._placed[0].is_stateless else self._placed[0], calls[0]
        if not is_fresh and (
            self._dirty.any or (placed.module is not self._module and self._weight_sync.is_stale())
        ):
            return None
        placed.notice_changes()
        size = call.rows
        if len(calls) > 1:
            if placed.skip_reason or placed.snapshot is None or placed.snapshot.is_training:
                raise NotJoined(placed.skip_reason or "it is in training mode")
            size = sum([each.rows for each in calls])
            size = padded(size, self._max_batch_size) if self.pads else size
        replica.drop_stale_recordings()
        key, reason = (call.layout, size), self._skip_reason or call.skip_reason
        if placed is not replica.placed:
            reason = reason or NOT_TRACED_YET
        if not reason and placed.is_pure and (found := replica.cache.find(key)):
            return found.run(calls), None
        safety = Safety.UNSAFE if reason else Safety.SAFE if placed.is_pure else Safety.UNKNOWN
        action = replica.cache.action_for(key, safety, purpose)
        may_pad = action is Action.RUN and safety is Safety.SAFE and len(calls) > 1
        if may_pad and (larger := replica.larger_recording(*key, self._max_batch_size)):
            return larger.run(calls), None
        is_traced = action is Action.RECORD or (self._traces and not placed.is_pure)
        results = placed.run(calls, size, key, traces=is_traced)
        reason = self._skip_reason or placed.skip_reason or reason
        if action is Action.RUN:
            return results, reason or replica.cache.skip_reason(key)
        reason = reason or placed.recordable_shapes.get(key, [NOT_TRACED_YET])[0]
        return results, reason or self._record(replica, calls, size, results)

    def _record(
        self, replica: Replica, calls: Sequence[TorchCall], size: int, expected: list[Any]
    ) -> str:
        placed, key, cache = replica.placed, (calls[0].layout, size), replica.cache
        replica.drop_stale_recordings()
        cache.budget = budget_on(
            placed.device.index, sum(each.placed is placed for each in self._replicas)
        )
        # Recordings share their recorder's memory, which comes free only when all have gone.
        if (recorder := replica.recorder) is None or recorder.size > cache.budget:
            recorder = replica.recorder = GraphRecorder(placed.device.index)
        try:
            new = recorder.record(placed, calls, size)
            new.held.append(placed.recordable_shapes.get(key))
            got = new.run(calls)
            if not all(
                self.agree(calls[0], got[at], expected[at], same_kernels=False)
                for at in {0, len(got) - 1}
            ):
                raise NotRecorded("its recording gave another answer")
        except Exception as error:
            cache.note_failure(key, reason := _explain(error))
            traceback.clear_frames(error.__traceback__)
            if not cache.recordings:
                replica.recorder = None
            return reason
        placed.notice_changes()
        if replica.epoch == placed.epoch:
            cache.add(key, new)
        row_size = sum(leaf.nbytes for leaf in calls[0].leaves) / calls[0].rows
        is_slow_to_copy = new.is_on_host and row_size > _LARGE_ROW
        self.batches_per_gpu = 4 if is_slow_to_copy else Backend.batches_per_gpu
        return BEING_RECORDED

    def have_same_inputs(self, one: TorchCall, other: TorchCall) -> bool:
        with eager.settings(None, one.home):
            return all(map(torch.equal, one.leaves, other.leaves))

    def agree(self, call: TorchCall, one: Any, other: Any, *, same_kernels: bool) -> bool:
        dtypes = {weight.dtype for weight in self._module.parameters()} | {
            call.autocast or torch.float32
        }
        coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        with eager.settings(None, call.home):
            agree = partial(eager.agree, same_kernels=same_kernels)
            return streams.relaxed(agree, one, other, coarsest, self._placed[0].device.type)

    def stats(self) -> dict[str, Any]:
        return replay_stats(self._counts)

    def free(self, replicas: list[Replica]) -> None:
        gpus = {placed.device.index for placed in self._placed} - {None}
        replicas.clear()
        self._dirty.close()
        self._replicas, self._placed, self._weight_sync = [], [], WeightSync(None, None)
        self._module = None
        if gpus and not torch.cuda._is_in_bad_fork():
            gc.collect()
            with gpu_context(min(gpus)):
                streams.relaxed(torch.cuda.empty_cache)


def _explain(error: Exception) -> str:
    if isinstance(error, NotRecorded):
        return str(error)
    if isinstance(error, torch.cuda.OutOfMemoryError) or getattr(error, "code", None) == 2:
        return "there was no memory to record it"
    text = str(error).partition("\n")[0]
    if "captur" in text:
        return f"it moves values between the GPU and the host{where_raised(error)}"
    return f"recording it failed ({text:.120}){where_raised(error)}"
