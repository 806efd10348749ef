"""The model on one device. It decides how each batch is run: by recordings, joined, or alone."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from threadctx._driver import streams
from threadctx._errors import ThreadCtxError
from threadctx._libraries.torch import eager
from threadctx._libraries.torch.arguments import Describer, TorchCall
from threadctx._libraries.torch.entry import OWN_GRAPHS, Entry
from threadctx._libraries.torch.learning import Learner
from threadctx._libraries.torch.model_thread import ModelThread
from threadctx._libraries.torch.proofs import NOT_WATCHED, KnownLayout, NoTrial
from threadctx._libraries.torch.recordings import Recordings
from threadctx._serving.backend import NotJoined, padded
from threadctx._serving.locks import AccessSet, call_if_free, call_with_access
from threadctx._serving.replay.cache import BEING_RECORDED, TOO_RARE

_MAX_WATCHES = 4  # of one call, to see it do nothing but compute
_RETRY_SECONDS = 0.005
_REPLAYED = "it was replayed after all"


class Options(NamedTuple):
    """`not_replayed` says why nothing is. With `learns`, calls are watched until they are known."""

    entry: Entry
    describer: Describer
    max_rows: int
    max_memory: int | None
    not_replayed: str | None
    learns: bool


class DeviceModule:
    """The user's module, or its copy on another GPU. Its Python runs with `reads` and `scratch`."""

    def __init__(
        self, module: Any, device: Any, options: Options, reads: list[Any], scratch: list[Any]
    ) -> None:
        self.device, self.options, self._waiting = device, options, set[object]()
        self._for_callers = AccessSet(reads, (), scratch, goes_first=True)
        self._in_background = AccessSet(reads, (), scratch, for_pool=True)
        self.recordings = Recordings(device, options.max_memory)
        self.quick, self._is_splitting = self.recordings.quick, False
        self.use(module)
        self.thread = ModelThread(self._step, self.recordings.has_urgent_work)
        self.recordings.wake = self.thread.wake
        if device.type == "cuda" and not options.not_replayed:
            self.thread.call(self._bound, self.recordings.start, module)

    def use(self, module: Any) -> None:
        options, recordings = self.options, self.recordings
        recordings.drop_all()
        learner = Learner(module, self.device, options.describer, recordings.drop_all)
        learner.function, recordings.fused, self._eager = options.entry.functions(module)
        if not options.not_replayed:
            self._eager = learner.function  # or callers would wait for the compiler
        self.module, self.learner, recordings.learner = module, learner, learner

    def notice_update(self) -> None:
        self.recordings.notice_update()
        for known in list(self.learner.layouts.values()):
            known.calls_until_watch = 0

    def on_its_thread(self, function: Callable[..., Any], /, *args: Any) -> Any:
        self._waiting.add(mark := object())
        try:
            work = self._for_callers, self._bound, function, *args
            return self.thread.call(call_with_access, *work)
        finally:
            self._waiting.discard(mark)

    def _bound(self, function: Callable[..., Any], /, *args: Any) -> Any:
        with eager.on_default_stream(self.device):
            if self.device.type != "cuda":
                return function(*args)
            # An ordinary copy or wait would invalidate a capture that another thread has begun.
            return streams.relaxed(function, *args)

    def _step(self) -> float | None:
        if not self.recordings.has_work():
            return None
        try:
            is_free = call_if_free(self._in_background, partial(self._bound, self.prepare_one))
        except ThreadCtxError:  # an update has failed, or the GPU has
            return None
        return 0 if is_free else _RETRY_SECONDS

    def prepare_one(self) -> None:
        self.learner.notice_changes()
        self.recordings.prepare_one()

    def run(self, calls: Sequence[TorchCall]) -> list[Any]:
        call = calls[0]
        if len(calls) > 1 and not all(each.is_in_range() for each in calls):
            raise NotJoined("a call in its batch had an index out of range", halves=True)
        if call.layout is not None:
            call.layout.sightings += len(calls)
        results, reason = self.run_batch(calls)
        self.recordings.count(reason, len(calls))
        return results

    def run_batch(self, calls: Sequence[TorchCall]) -> tuple[list[Any], str | None]:
        """The results, and why they were not replayed."""
        call, reason = calls[0], self.options.not_replayed
        if not reason and call.layout is not None:
            results, reason = self._replay(calls)
            if results is not None:
                return results, None
        results, found = self.on_its_thread(self._run_when_its_turn_comes, calls)
        if found is _REPLAYED:
            return results, None
        if call.layout is None:
            found = call.skip_reason
        return results, self.options.not_replayed or found or reason

    def ready(self, calls: Sequence[TorchCall]) -> tuple[KnownLayout, int] | None:
        """What is known of their layout, and the length to pad them to, if trials are allowed.

        Otherwise a lone call gets None, and a batch is refused.
        """
        call, known = calls[0], self.learner.layouts.get(calls[0].layout)
        reason = call.layout.padding_reason or (known.skip_reason if known else NOT_WATCHED)
        # Padding never passes a length that the model has been seen to take.
        if known and not reason and max(each.length for each in calls) <= known.longest:
            return known, min(call.bucket, known.longest)
        if len(calls) > 1:
            raise NotJoined(reason or NOT_WATCHED, halves=reason in (None, NOT_WATCHED))
        return None

    def size_for(self, calls: Sequence[TorchCall]) -> int:
        call, rows = calls[0], sum(each.rows for each in calls)
        if call.key is None or (self.device.type == "cpu" and self.options.not_replayed):
            return rows
        # Calls that are padded come in several lengths, so they have fewer sizes.
        size = 1 << (rows - 1).bit_length() if call.length else padded(rows, 1 << 62)
        return max(min(size, call.max_rows or self.options.max_rows), rows)

    def _key_for(self, known: KnownLayout, length: int, calls: Sequence[TorchCall]) -> Any:
        """That of the best plan for these calls. A lone call that cannot be padded has its own."""
        size, rows = self.size_for(calls), {each.rows for each in calls}
        refusals = (known.refusals.get((length, size, count)) for count in rows)
        if (refusal := next(filter(None, refusals), None)) and len(calls) > 1:
            raise NotJoined(refusal, halves=len(rows) > 1)
        return known, length, calls[0].rows if refusal else size

    def is_splitting(self) -> bool:
        """Whether batches are run in many parts, while their own sizes are being prepared."""
        self._is_splitting = self._is_splitting and self.recordings.has_work()
        return self._is_splitting

    def _replay(self, calls: Sequence[TorchCall]) -> tuple[list[Any] | None, str]:
        """With the recordings that are ready. With None, the calls may be joined eagerly."""
        recordings, call = self.recordings, calls[0]
        if self.learner.has_changed():  # a running call may be about to put it back
            self.on_its_thread(self.learner.notice_changes)
        if (ready := self.ready(calls)) is None or not call.is_in_range():
            return None, NOT_WATCHED if ready is None else "an index was out of range"
        known, rows = ready[0], {each.rows for each in calls}
        key = self._key_for(*ready, calls)
        best = recordings.plan_for(key)
        is_best = best is not None and best.takes(calls)
        parts: Any = [(best, calls)] if is_best else recordings.parts_for(known, calls)
        if parts is None and known not in recordings.failures:
            # A new shape can take seconds, so first comes one that serves any such call alone.
            first, callers = self._key_for(known, known.longest, [call]), len(self._waiting)
            recordings.want(first, {call.rows}, len(calls) * (callers + 1), is_urgent=True)
            best = recordings.plan_for(key) if first == key else recordings.want(key, rows, 1)
        elif not is_best:
            best = recordings.want(key, rows, 1)
        if parts is None:
            reason = recordings.failures.get(known) or recordings.cache.skip_reason((*key, 0))
            if len(calls) > 1 and reason is TOO_RARE:
                raise NotJoined(BEING_RECORDED)
            return None, BEING_RECORDED if best and reason is TOO_RARE else reason
        self._is_splitting |= len(parts) > 2
        results = []
        for plan, part in parts:
            if not plan.is_checked:
                self.on_its_thread(recordings.check, plan)
            if (own := recordings.replay(plan, part)) is None:
                return None, BEING_RECORDED
            results += own
        if best and is_best:
            recordings.add_route(calls, best)
        return results, ""

    def _run_when_its_turn_comes(self, calls: Sequence[TorchCall]) -> tuple[list[Any], str | None]:
        """A recording may have been made while it waited behind other callers."""
        may_replay = not self.options.not_replayed and calls[0].layout is not None
        if may_replay and len(self._waiting) > 1 and (results := self._replay(calls)[0]):
            return results, _REPLAYED
        return self._run_eagerly(calls)

    def _run_eagerly(self, calls: Sequence[TorchCall]) -> tuple[list[Any], str | None]:
        """Recordings give their memory up to a call that needs it."""
        run = self._run_joined if len(calls) > 1 else self._run_alone
        try:
            results = run(calls)
        except torch.cuda.OutOfMemoryError as error:
            if not self.recordings.memory():
                raise
            self.recordings.drop_all()
            if not calls[0].kind.is_stateless:  # it may have had its effects already
                raise
            traceback.clear_frames(error.__traceback__)
            results = None
        finally:
            _refuse_own_graphs(sys.exc_info()[1])
        if results is None:
            gc.collect()
            results = run(calls)
        known = self.learner.layouts.get(calls[0].layout)
        return results, known.skip_reason if known else None

    def _run_joined(self, calls: Sequence[TorchCall]) -> list[Any]:
        self.learner.notice_changes()
        call, size, rows = calls[0], self.size_for(calls), {each.rows for each in calls}
        ready = self.ready(calls)
        assert ready is not None
        (known, length), cuts = ready, None
        try:
            for count in rows:
                if refusal := known.why_not_joined(length, size, count):
                    raise NotJoined(refusal, halves=len(rows) > 1)
            if any(e.length < length for e in calls) and (cuts := known.cuts_for(length)) is None:
                raise NotJoined(call.layout.padding_reason or "it is too short to test padding on")
        except NoTrial as refusal:
            raise NotJoined(str(refusal)) from None
        inputs = eager.join(calls, size, length, self.device)
        with eager.as_its_caller(call, self.device):
            result = eager.forward_as_recorded(self._eager, call, inputs)
        return eager.split(calls, size, result, cuts)

    def _run_alone(self, calls: Sequence[TorchCall], *, is_wanted: bool = False) -> list[Any]:
        """The module's own call, watched if there is something to learn."""
        call, learner, kind = calls[0], self.learner, calls[0].kind
        learner.check_locals(call)
        is_due, known = not kind.is_watched, learner.layouts.get(call.layout)
        if self.options.learns and call.layout and (is_wanted or call.layout.sightings > 1):
            learner.notice_changes()
            known = learner.known(call.layout)
            known.calls_until_watch -= 1
            is_due |= bool(known.skip_reason) and known.calls_until_watch < 0
        if self.options.learns and not kind.is_stateless:  # for calls of ever new shapes
            kind.sightings += 1
            is_due |= not kind.sightings & (kind.sightings - 1)
        # A longer input may run past a table of positions.
        size = max((each.numel() for each in call.tensors()), default=0) // call.rows
        has_indexes = bool(kind.limits) and (size > kind.largest or not call.is_in_range())

        def run(args: Any, kwargs: Any, inputs: list[Any]) -> Any:
            with eager.as_its_caller(call, self.device):
                if is_due or has_indexes:
                    watch = learner.watch if is_due else learner.check_indexes
                    return watch(call, args, kwargs, inputs)
                return eager.forward(self._eager, args, kwargs)

        if is_due:
            learner.notice_changes()
        result = eager.call_alone(run, call, self.device)
        kind.largest = max(kind.largest, size)
        if known and not known.skip_reason and call.length > known.longest:
            known.take_example(call)
            self.recordings.notice_longer_call()
        return [result]

    def lacks_variables(self, call: TorchCall) -> bool:
        """Whether the model has turned out to read a ContextVar that this call did not bring."""
        return len(call.settings[2:]) < len(self.options.describer.variables)

    def learn(self, call: TorchCall) -> KnownLayout | None:
        """Makes the call until it is known, but as seldom as can be if it has effects."""
        for _ in range(_MAX_WATCHES):
            self._run_alone([call], is_wanted=True)
            known = self.learner.layouts.get(call.layout)
            is_stale = self.lacks_variables(call)
            if known is None or not known.skip_reason or known.calls_until_watch > 0 or is_stale:
                break
        return None if known is None or known.skip_reason else known


def _refuse_own_graphs(error: BaseException | None) -> None:
    """torch.compile's own CUDA graphs overwrite an answer with the next caller's."""
    if (trees := sys.modules.get("torch._inductor.cudagraph_trees")) is not None:
        frames = traceback.walk_tb(error.__traceback__ if error else None)
        has_failed = any(frame.f_globals is vars(trees) for frame, _ in frames)
        if has_failed or getattr(trees.local, "tree_manager_containers", None):
            raise ThreadCtxError(OWN_GRAPHS)
