"""PyTorch's side of the serving pool: the model on each device, its locks, and its updates."""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from threadctx._driver import streams
from threadctx._errors import ThreadCtxError
from threadctx._libraries.torch import eager, recorder
from threadctx._libraries.torch.arguments import Describer, TorchCall
from threadctx._libraries.torch.device_module import DeviceModule, Options
from threadctx._libraries.torch.entry import Entry
from threadctx._libraries.torch.guards import Guards
from threadctx._libraries.torch.large_calls import run_large
from threadctx._libraries.torch.warming import warm_up
from threadctx._libraries.torch.weight_sync import NotCopied, WeightSync
from threadctx._libraries.torch.weight_watch import WeightWatch
from threadctx._locks import ForkSafeLock
from threadctx._scope.scope import Binding, gpu_context
from threadctx._serving.backend import Backend
from threadctx._serving.items import call_or_restore
from threadctx._serving.locks import AccessSet, ChangeTracker, call_with_access
from threadctx._serving.replay.cache import replay_stats

# A worker takes about as long to copy a row of this many bytes as the GPU takes to use it.
_LARGE_ROW = 128 << 10

# For each module and weight, what stands for its values and for its Python in the locks.
_tokens: Any = WeakIdKeyDictionary()
_tokens_lock = ForkSafeLock()


def _tokens_of(module: Any) -> tuple[list[object], list[object]]:
    """Pools that share any part of a model share that part's."""
    own = object(), object()
    with _tokens_lock:
        parts = [*module.modules(), *module.parameters(), *module.buffers()]
        found = {own, *(_tokens.setdefault(part, own) for part in parts)}
    return [values for values, _ in found], [python for _, python in found]


class TorchBackend(Backend):
    """A replica is the right to run one batch on a DeviceModule."""

    def __init__(
        self,
        entry: Entry,
        devices: set[int | None],
        preprocess: Callable[[list[Any]], Any] | None,
        pad: Any,
        replay: bool,
        max_rows: int,
        max_memory: int | None,
    ) -> None:
        kind = "cpu" if None in devices else "cuda"
        not_replayed = recorder.skip_reason(kind) if replay else "replay is off"
        self.replays, self._preprocess = not not_replayed, preprocess
        self.takes_items = preprocess is not None
        self.bulk_per_gpu, self._usual_batches = 4 * self.replays, Backend.batches_per_gpu
        self.describer = Describer(kind, pad, max_rows, self.replays)
        self.prepare = self.describer.raw if preprocess else self.describer.describe  # type: ignore[method-assign]
        learns = self.replays or max_rows > 1 or len(devices) > 1
        self._options: Any = Options(
            entry, self.describer, max_rows, max_memory, not_replayed, learns
        )
        self._has_home = entry.home.index in devices
        self._weights, self._python = _tokens_of(entry.module)
        self._copies = object()  # it stands for what a refresh changes
        self.reading = AccessSet(self._weights, for_pool=True)
        self.updating = AccessSet((), self._weights, for_pool=True, overwrites=True)
        self._using_copies = AccessSet([self._copies])
        self._refreshing = AccessSet(self._weights, [self._copies], for_pool=True)
        self._dirty, self._lock = ChangeTracker(self._weights), ForkSafeLock()
        self._weight_sync: WeightSync | None = None
        self._placed: list[DeviceModule] = []  # the first has the state, if the model has any
        self._counts: list[dict[str | None, int]] = []
        self._on_one_gpu: str | None = None  # why only the first is used
        if learns:
            eager.prepare_transformers()

    @property
    def batches_per_gpu(self) -> int:  # type: ignore[override]
        """A batch's parts run one after another, so more batches then use more lanes."""
        return 8 if any(map(DeviceModule.is_splitting, self._placed)) else self._usual_batches

    def make(self, gpu: Binding | None) -> DeviceModule:
        device = home = self._options.entry.home
        if gpu is not None:
            device = torch.device("cpu") if gpu.device is None else torch.device("cuda", gpu.device)
        if self._has_home and not self._placed:
            self._add(self._options.entry.module, home, self._python)
        placed = next((each for each in self._placed if each.device == device), None)
        placed = placed or call_with_access(self._refreshing, self._add_copy, device)
        placed.recordings.max_lanes += 1
        return placed

    def _add(self, module: Any, device: Any, python: list[object]) -> DeviceModule:
        placed = DeviceModule(module, device, self._options, [*self._weights, self._copies], python)
        self._placed.append(placed)
        self._counts.append(placed.recordings.counts)
        return placed

    def _add_copy(self, device: Any) -> DeviceModule:
        entry = self._options.entry
        self._weight_sync = self._weight_sync or WeightSync(entry.module, entry.home)
        self._refresh()
        module = self._copy_to(device)
        return self._placed[0] if module is None else self._add(module, device, [object()])

    def _copy_to(self, device: Any) -> Any:
        assert self._weight_sync is not None
        try:
            return self._weight_sync.copy_to(device)
        except NotCopied as reason:
            if not self._has_home:
                raise ThreadCtxError(
                    f"ModelPool cannot put this model on {device}, since {reason}. Move it there "
                    "yourself and leave `devices` out, or serve it with ReplicaPool."
                ) from None
            self._on_one_gpu = str(reason)
            return None

    def device_of(self, replica: DeviceModule) -> int | None:
        return replica.device.index  # type: ignore[no-any-return]

    def preprocess(self, _: None, calls: Sequence[TorchCall]) -> list[TorchCall]:
        assert self._preprocess is not None
        found = call_or_restore(self._preprocess, [call.args[0] for call in calls])
        names, columns = (
            (list(found), [*found.values()]) if isinstance(found, Mapping) else (None, [found])
        )
        if not columns or any(
            isinstance(each, (str, set)) or not hasattr(each, "__len__") or len(each) != len(calls)
            for each in columns
        ):
            raise ThreadCtxError(
                f"preprocess was given a list of {len(calls)}, and returned {found!r:.80}. It must "
                "return an entry for each item, or a mapping from keywords to such lists."
            )
        return list(self.describer.items(calls, names, zip(*columns)))

    def run(self, replica: DeviceModule, calls: Sequence[TorchCall]) -> list[Any]:
        if self._weight_sync is not None:
            return self._with_fresh_copies(calls[0], self._run_on_any, replica, calls)  # type: ignore[no-any-return]
        if self._dirty.any:
            self._refresh()
        return replica.quick(calls) or self._run_slowly(replica, calls)

    def _run_slowly(self, placed: DeviceModule, calls: Sequence[TorchCall]) -> list[Any]:
        if (call := calls[0]).home == torch.device("cpu") and self.replays and call.key is not None:
            is_slow_to_copy = sum(each.nbytes for each in call.tensors()) > _LARGE_ROW * call.rows
            self._usual_batches = 4 if is_slow_to_copy else Backend.batches_per_gpu
        if call.key is not None and call.rows > self._options.max_rows > 1:
            return [run_large(placed, call)]
        return placed.run(calls)

    def _needs_first(self, call: TorchCall) -> bool:
        """State lives in one place, and any kind of call may read what another has changed."""
        return bool(self._on_one_gpu) or not call.kind.is_stateless or self.describer.has_state()

    def _run_on_any(self, placed: DeviceModule, calls: Sequence[TorchCall]) -> list[Any]:
        first = self._placed[0]
        if self._needs_first(calls[0]):
            placed = first
        try:
            return placed.quick(calls) or self._run_slowly(placed, calls)
        except RuntimeError as error:
            if placed is first or "same device" not in str(error):
                raise
        results = self._run_slowly(first, calls)
        self._on_one_gpu = "it uses a tensor that stays on one GPU"
        return results

    def _with_fresh_copies(self, call: TorchCall, function: Callable[..., Any], *args: Any) -> Any:
        """It then takes them as they are, since training may change the model at any time."""
        assert self._weight_sync is not None
        is_on_home = self._has_home and self._needs_first(call)
        if self._dirty.any or (not is_on_home and self._weight_sync.is_stale()):
            call_with_access(self._refreshing, self._refresh)
        return call_with_access(self._using_copies, function, *args)

    def _refresh(self) -> None:
        with self._lock:
            is_updated, sync = self._dirty.any, self._weight_sync
            if sync and (is_updated or sync.is_stale()) and not sync.refresh():
                for placed in self._placed[self._has_home :]:
                    placed.use(torch.nn.Module())  # so that the old weights go first
                    if (module := self._copy_to(placed.device)) is not None:
                        placed.use(module)
            for placed in self._placed if is_updated else ():
                placed.notice_update()
            self._dirty.clear()

    def warm_up(self, replica: DeviceModule, call: TorchCall) -> None:
        call.warmed = call.warmed or []
        if self._weight_sync is not None:
            self._with_fresh_copies(call, self._warm_up, replica, call)
        else:
            self._refresh()
            self._warm_up(replica, call)

    def _warm_up(self, placed: DeviceModule, call: TorchCall) -> None:
        """The replicas of a device come in turn, and the first does the work of all."""
        for each in dict.fromkeys([self._placed[0], placed]):
            has_state = self._needs_first(call)
            if each not in call.warmed and (each is self._placed[0] or not has_state):
                warm_up(each, call)
                call.warmed.append(each)

    def watch(self) -> Callable[[], bool]:
        """A function that says whether the model has changed since now."""
        if (options := self._options) is None:
            return bool
        module, guards = options.entry.module, Guards()
        for layer in module.modules():
            for part in (vars(layer), layer._parameters, layer._buffers, layer._modules):
                if isinstance(part, dict):
                    guards.add_dict("a layer", part)
        weights = WeightWatch([*module.parameters(), *module.buffers()])
        return lambda: weights.has_changed() or bool(guards.first_change())

    def stats(self) -> dict[str, Any]:
        on_gpus = [each for each in self._placed if each.device.type == "cuda"]
        stats = {"memory": {each.device.index: each.recordings.memory() for each in on_gpus}}
        has_state = self.describer.has_state() and "it has state or side effects"
        if self._weight_sync and (reason := self._on_one_gpu or (len(on_gpus) > 1 and has_state)):
            return replay_stats(self._counts) | stats | {"on_one_gpu_because": reason}
        return replay_stats(self._counts) | stats

    def stop(self) -> None:
        for placed in self._placed:
            placed.thread.stop()

    def free(self, replicas: list[DeviceModule]) -> None:
        gpus = {placed.device.index for placed in self._placed} - {None}
        replicas.clear()
        self._dirty.close()
        self._placed, self._weight_sync, self._options = [], None, None
        if gpus and not torch.cuda._is_in_bad_fork():
            gc.collect()
            with gpu_context(min(gpus)):
                streams.relaxed(torch.cuda.empty_cache)
