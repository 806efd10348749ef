"""PyTorch's side of the serving pool: each batch goes to a recording, or to the module."""

from __future__ import annotations

import gc
import traceback
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Optional

import torch

from threadctx._core.errors import ThreadCtxError
from threadctx._core.scope import Binding, gpu_context
from threadctx._libraries.torch import eager, recording
from threadctx._libraries.torch.arguments import Call
from threadctx._libraries.torch.mirrors import Mirrors
from threadctx._libraries.torch.observing import where_raised
from threadctx._libraries.torch.recording import NotRecorded, Recording, Studio
from threadctx._libraries.torch.snapshots import compiled_parts
from threadctx._libraries.torch.twins import UNDER_STUDY, Twin
from threadctx._scopes import stream_calls
from threadctx._scopes.devices import devices
from threadctx._serving.access import AccessSet, DirtySet, call_with_access
from threadctx._serving.admission import (
    MOST_RECORDINGS,
    SHARE_FOR_RECORDINGS,
    WARMING_UP,
    Admission,
)
from threadctx._serving.back_end import BackEnd, NotJoined
from threadctx._serving.batches import padded

_Outcome = tuple[list[Any], Optional[str]]  # the results, and why they were not replayed

_SERVING, _WARMING, _CHECKING = range(3)
_MOST_CALLS_TO_WARM = 6
_LARGE_ROW = (
    128 << 10
)  # bytes; a worker takes about as long to copy such rows as the GPU to use them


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
    def __init__(self, twin: Twin) -> None:
        self.twin, self.epoch = twin, twin.epoch
        self.recordings: dict[Hashable, Recording] = {}
        self.studio: Studio | None = None
        self.admission, self.replayed = Admission(), [0]
        self.last_reason: str | None = None

    def larger_recording(self, layout: Hashable, size: int, most: int) -> Recording | None:
        """More padding costs less than an eager call."""
        found = (self.recordings.get((layout, rows)) for rows in range(size, most + 1))
        return next(filter(None, found), None) if self.twin.is_pure else None

    def drop_recordings(self) -> None:
        if self.recordings:
            self.admission.note_drop(self.replayed[0])
        self.recordings, self.studio, self.epoch = {}, None, self.twin.epoch


class Modules(BackEnd):
    needs_row_check = True

    def __init__(
        self, module: Any, home: Any, device_type: str, replay: bool, most_rows: int, spreads: bool
    ) -> None:
        self._module, self._home, self._most_rows = module, home, most_rows
        self._obstacle = "replay is off" if not replay else "the model is on the CPU"
        if replay and device_type == "cuda":
            self._obstacle = recording.obstacle() or ""
        self.pads = not self._obstacle
        self._studies = self.pads or most_rows > 1 or spreads
        self.prepare = partial(Call, device_type)  # type: ignore[method-assign]
        weights, copies = [None], [None]  # they stand for what an update and a refresh change
        self.reading: AccessSet = AccessSet([weights, copies], for_pool=True)
        self.updating = AccessSet((), [weights], for_pool=True, overwrites=True)
        self._refreshing = AccessSet([weights], [copies], for_pool=True)
        self._dirty, self._updates = DirtySet([weights]), 0
        self._mirrors, self._twins = Mirrors(module, home), list[Twin]()
        self._replicas: list[Replica] = []
        self._replayed: list[list[int]] = []
        self._reasons = Counter[str]()

    @property
    def version(self) -> int:  # type: ignore[override]
        return self._updates + sum(twin.epoch for twin in self._twins)

    def make(self, gpu: Binding | None) -> Replica:
        device = self._home
        if gpu is not None:
            device = torch.device("cpu") if gpu.device is None else torch.device("cuda", gpu.device)
        twin = next((each for each in self._twins if each.device == device), None)
        if twin is None and device == self._home:
            self._twins.insert(0, twin := Twin(self._module, device, for_replay=self.pads))
        elif twin is None:
            add = partial(self._mirrors.add, device, for_replay=self.pads)
            self._twins.append(twin := call_with_access(self._refreshing, add))
        self._replicas.append(replica := Replica(twin))
        self._replayed.append(replica.replayed)
        return replica

    def device_of(self, replica: Replica) -> int | None:
        return replica.twin.device.index  # type: ignore[no-any-return]

    def run(
        self, replica: Replica | None, calls: Sequence[Call], purpose: int = _SERVING
    ) -> list[Any]:
        if replica is None:
            call_with_access(self._refreshing, self._refresh, True)
            self._reasons["it was called inside updating()"] += 1
            run = partial(self._twins[0].run, calls, calls[0].rows, None, studies=False)
            return call_with_access(self.reading, run)
        outcome = call_with_access(self.reading, self._run, replica, calls, purpose, False)
        while outcome is None:
            call_with_access(self._refreshing, self._refresh, False)
            # Take the copies as they are now: a training thread may make them stale at any moment.
            outcome = call_with_access(self.reading, self._run, replica, calls, purpose, True)
        results, reason = outcome
        if purpose != _SERVING:
            replica.last_reason = reason
        elif reason is None:
            replica.replayed[0] += len(calls)
        else:
            self._reasons[reason] += len(calls)
        return results

    def rerun(self, replica: Replica, calls: Sequence[Call]) -> list[Any]:
        return self.run(replica, calls, _CHECKING)

    def warm_up(self, replica: Replica, calls: Sequence[Call]) -> None:
        """A model that has state or effects is called as seldom as can be."""
        for _ in range(_MOST_CALLS_TO_WARM):
            self.run(replica, calls, _WARMING)
            twin = replica.twin
            is_learning = self._studies and not twin.is_pure and twin.is_worth_studying()
            if replica.last_reason != UNDER_STUDY and not is_learning:
                return

    def _refresh(self, is_updating: bool) -> None:
        is_updated = is_updating or self._dirty.any
        for twin in self._twins:
            twin.notice_changes()
        has_mirrors = any(twin.module is not self._module for twin in self._twins)
        if has_mirrors and (is_updated or self._mirrors.is_stale()):
            self._mirrors.refresh()
        if is_updated:
            self._updates += 1
            self._dirty.catch_up(id)
        for twin in self._twins if is_updated else ():
            twin.notice_update()
        for replica in self._replicas:  # or idle ones would keep old weights alive
            if replica.epoch != replica.twin.epoch:
                replica.drop_recordings()

    def _run(
        self, replica: Replica, calls: Sequence[Call], purpose: int, is_fresh: bool
    ) -> _Outcome | None:
        """None if the copies must be refreshed first."""
        # A model with state has it in one place.
        twin, call = replica.twin if self._twins[0].is_stateless else self._twins[0], calls[0]
        if self._dirty.any or (
            twin.module is not self._module and not is_fresh and self._mirrors.is_stale()
        ):
            return None
        twin.notice_changes()
        size = call.rows
        if len(calls) > 1:
            if twin.obstacle or twin.snapshot is None or twin.snapshot.is_training:
                raise NotJoined(twin.obstacle or "it is in training mode")
            size = sum([each.rows for each in calls])
            size = padded(size, self._most_rows) if self.pads else size
        if replica.epoch != replica.twin.epoch:
            replica.drop_recordings()
        if (
            twin.is_pure
            and twin is replica.twin
            and (found := replica.recordings.get((call.layout, size)))
        ):
            return found.run(calls), None
        return self._run_unrecorded(replica, twin, calls, size, purpose)

    def _run_unrecorded(
        self, replica: Replica, twin: Twin, calls: Sequence[Call], size: int, purpose: int
    ) -> _Outcome:
        key = calls[0].layout, size
        reason = self._obstacle or calls[0].obstacle
        if not reason and twin is not replica.twin:
            reason = UNDER_STUDY
        elif not reason and purpose != _WARMING:
            reason = WARMING_UP if purpose == _CHECKING else replica.admission.refusal(key)
            if (
                reason
                and len(calls) > 1
                and (larger := replica.larger_recording(*key, self._most_rows))
            ):
                return larger.run(calls), None
        studies = not reason or (self._studies and not twin.is_pure)
        results = twin.run(calls, size, key, studies=studies)
        if not self._obstacle:
            reason = twin.obstacle or reason
        reason = reason or twin.cleared.get(key, [UNDER_STUDY])[0]
        return results, reason or self._record(replica, calls, size, results)

    def _record(
        self, replica: Replica, calls: Sequence[Call], size: int, expected: list[Any]
    ) -> str:
        twin, key = replica.twin, (calls[0].layout, size)
        if replica.epoch != twin.epoch:
            replica.drop_recordings()
        studio = replica.studio = replica.studio or Studio(twin.device.index)
        sharers = sum(each.twin is twin for each in self._replicas)
        budget = SHARE_FOR_RECORDINGS * devices()[twin.device.index].total_memory / sharers
        try:
            if studio.size > budget or len(replica.recordings) >= MOST_RECORDINGS:
                raise NotRecorded("its replica's recordings have taken their share of the memory")
            new = studio.record(twin, calls, size)
            new.held.append(twin.cleared.get(key))
            got = new.run(calls)
            if not all(
                self.agree(calls[0], got[at], expected[at], same_kernels=False)
                for at in {0, len(got) - 1}
            ):
                raise NotRecorded("its recording gave another answer")
        except Exception as error:
            replica.admission.note_failure(key, reason := _explain(error))
            traceback.clear_frames(error.__traceback__)
            if not replica.recordings:
                replica.studio = None
            return reason
        twin.notice_changes()
        if replica.epoch == twin.epoch:
            replica.recordings[key] = new
        row_size = sum(leaf.nbytes for leaf in calls[0].leaves) / calls[0].rows
        self.shares = 4 if new.is_on_host and row_size > _LARGE_ROW else BackEnd.shares
        return "it was being recorded"

    def have_same_inputs(self, one: Call, other: Call) -> bool:
        with eager.settings(None, one.home):
            return all(map(torch.equal, one.leaves, other.leaves))

    def agree(self, call: Call, one: Any, other: Any, *, same_kernels: bool) -> bool:
        dtypes = {weight.dtype for weight in self._module.parameters()} | {
            call.autocast or torch.float32
        }
        coarsest = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
        with eager.settings(None, call.home):
            return stream_calls.relaxed(
                partial(
                    eager.agree,
                    one,
                    other,
                    coarsest,
                    self._twins[0].device.type,
                    same_kernels=same_kernels,
                )
            )

    def stats(self, counts: dict[str, Any]) -> dict[str, Any]:
        replayed = sum(count for (count,) in self._replayed)
        return counts | {"replayed": replayed, "not_replayed_because": dict(self._reasons)}

    def free(self, replicas: list[Replica]) -> None:
        gpus = {twin.device.index for twin in self._twins} - {None}
        replicas.clear()
        self._dirty.close()
        self._replicas, self._twins, self._mirrors = [], [], Mirrors(None, None)
        self._module = None
        if gpus and not torch.cuda._is_in_bad_fork():
            gc.collect()
            with gpu_context(min(gpus)):
                stream_calls.relaxed(torch.cuda.empty_cache)


def _explain(error: Exception) -> str:
    if isinstance(error, NotRecorded):
        return str(error)
    if isinstance(error, torch.cuda.OutOfMemoryError) or getattr(error, "code", None) == 2:
        return "there was no memory to record it"
    text = str(error).partition("\n")[0]
    if "captur" in text:
        return f"it moves values between the GPU and the host{where_raised(error)}"
    return f"recording it failed ({text:.120}){where_raised(error)}"
