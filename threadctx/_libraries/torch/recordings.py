"""One device's recordings: those that are ready serve, while those in demand are prepared."""

from __future__ import annotations

import logging
import threading
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import torch

from threadctx._libraries.torch import eager, recorder
from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.guards import Guards
from threadctx._libraries.torch.learning import Learner
from threadctx._libraries.torch.proofs import KnownLayout, NoTrial, agree
from threadctx._libraries.torch.python_calls import where_raised
from threadctx._libraries.torch.replaying import Plan, Replayer
from threadctx._libraries.torch.tracing import MOVES_VALUES
from threadctx._libraries.torch.trees import Tree
from threadctx._serving.replay.cache import NO_MEMORY, GraphCache, NotRecorded
from threadctx._serving.replay.policy import Action, Purpose, Safety

_Key = tuple[KnownLayout, int, int]  # with a length and a size

_MAX_PLANS = 1024
_MAX_PADDING = 8  # times a call's rows, beyond which an eager call is quicker
# By the bytes of a call's largest tensor: those of all its copies at first, and when it is busy.
_FIRST_COPIES, _MOST_COPIES = 64 << 20, 256 << 20
_LIGHT = 32 << 20  # recordings with no larger tensor start on different lanes

_log = logging.getLogger("threadctx")


class TorchPlan(Plan):
    """`demand` counts the calls that have missed it since it was last worked on. They had `asked`
    rows, and it is to have `copies` recordings. It `is_checked` since the last update.
    """

    def __init__(self, key: _Key) -> None:
        self.key, (self.known, self.length, self.size) = key, key
        self.row_counts, self.cuts, self.recordings = set(), None, []
        self.demand, self.asked, self.copies = 0, set[int](), 1
        self.is_checked, self.is_urgent, self.largest = True, False, 0

    def priority(self) -> tuple[bool, bool, int]:
        """Callers wait for an urgent one. Another copy is quick, where a new shape may not be."""
        return self.is_urgent, bool(self.recordings), self.demand


class Recordings(Replayer):
    """Any thread serves. Only the model's thread prepares, and `wake()` tells it to."""

    learner: Learner
    wake: Callable[[], None]

    def __init__(self, device: Any, max_memory: int | None) -> None:
        self._device, self._max_memory, self._lock = device, max_memory, threading.RLock()
        self.cache: GraphCache[recorder.TorchRecording] = GraphCache(0)
        self.fused: Any = None  # what torch.compile has made of the module
        self.max_lanes, self.lanes, self.guards = 0, list[recorder.Lane](), Guards()
        self.failures: dict[KnownLayout, str] = {}  # why the last try failed, of layouts with none
        self._plans: dict[_Key, TorchPlan] = {}
        self._wanted: dict[TorchPlan, None] = {}
        self._first_lanes: dict[Hashable, int] = {}
        self._is_tidy = True

    def start(self, module: Any) -> None:
        if any(isinstance(each, torch.nn.RNNBase) for each in module.modules()):
            self.lanes.append(recorder.Lane(self._device))
            self.lanes[0].start_cudnn()

    def drop_all(self) -> None:
        with self._lock:
            self.routes, self.guards = {}, Guards()
            for plan in self._plans.values():
                plan.recordings = []
            self._plans, self._wanted, self.failures, self._first_lanes = {}, {}, {}, {}
            self.cache.keep_newest(0)

    def notice_update(self) -> None:
        with self._lock:
            self.routes = {}
            for plan in self._plans.values():
                plan.is_checked = False

    def notice_longer_call(self) -> None:
        """Calls may now be padded further, and they will ask again for what they need."""
        with self._lock:
            self.routes, self._wanted = {}, {}

    def plan_for(self, key: _Key) -> TorchPlan | None:
        return self._plans.get(key)

    def want(
        self,
        key: _Key,
        rows: set[int],
        copies: int,
        purpose: Purpose = Purpose.SERVE,
        *,
        is_urgent: bool = False,
    ) -> TorchPlan | None:
        """Counts a batch whose best plan this is. Returns that, if it has one."""
        with self._lock:
            if len(self._plans) > _MAX_PLANS:  # most have lost their recordings, or never had any
                self._plans = {at: each for at, each in self._plans.items() if each.recordings}
                self.routes, self._wanted, self.failures, self._first_lanes = {}, {}, {}, {}
            plan = self._plans.get(key)
            safety = Safety.SAFE if plan and rows <= plan.asked else Safety.UNKNOWN
            action = self.cache.action_for((*key, 0), safety, purpose)
            is_new = plan and plan.recordings and (safety is Safety.UNKNOWN or copies > plan.copies)
            if action is Action.RECORD or is_new:
                plan = plan or self._plans.setdefault(key, TorchPlan(key))
                plan.asked, plan.copies = plan.asked | rows, max(plan.copies, copies)
                plan.is_urgent |= is_urgent
                self._add_demand(plan)
        return plan

    def note_busy(self, plan: TorchPlan) -> None:
        """Its launches have often had to wait for a lane."""
        most = min(max(_MOST_COPIES // max(plan.largest, 1), 2), self.max_lanes)
        with self._lock:
            if len(plan.recordings) < most and self._plans.get(plan.key) is plan:
                key = *plan.key, len(plan.recordings)
                if self.cache.action_for(key, Safety.SAFE, Purpose.SERVE) is not Action.RUN:
                    plan.copies = len(plan.recordings) + 1
                    self._add_demand(plan)

    def _add_demand(self, plan: TorchPlan) -> None:
        plan.demand += 1
        if plan not in self._wanted:
            self._wanted[plan] = None
            self.wake()

    def add_route(self, calls: Sequence[TorchCall], plan: TorchPlan) -> None:
        with self._lock:
            if self.learner.snapshot and plan.is_checked and self._plans.get(plan.key) is plan:
                self.guards, call = self.learner.snapshot.guards, calls[0]
                self.routes[call.key or call.layout, sum(each.rows for each in calls)] = plan

    def parts_for(self, known: KnownLayout, calls: Sequence[TorchCall]) -> list[Any] | None:
        """Plans that are ready, each with its share of the calls. None if one has no plan."""
        most = _MAX_PADDING * sum(call.rows for call in calls)
        plans = [each for each in list(self._plans.values()) if each.known is known]
        if fitting := [plan for plan in plans if plan.size <= most and plan.takes(calls)]:
            return [(min(fitting, key=lambda plan: plan.size * (plan.length or 1)), calls)]
        middle = len(calls) // 2
        first = middle and self.parts_for(known, calls[:middle])
        second = first and self.parts_for(known, calls[middle:])
        return [*first, *second] if first and second else None

    def has_work(self) -> bool:
        return bool(self._wanted) or not self._is_tidy

    def has_urgent_work(self) -> bool:
        return any(plan.is_urgent for plan in list(self._wanted))

    def prepare_one(self) -> None:
        """One step, for the plan in most demand. With none, it improves a recording."""
        with self._lock:
            plan = max(self._wanted, key=TorchPlan.priority, default=None)
        if plan is None:
            return self._tidy()
        is_done, key = True, (*plan.key, len(plan.recordings))
        try:
            is_done = self._prepare(plan)
        except BaseException as error:
            with self._lock:
                self.cache.note_failure(key, reason := _explain(error))
                if not any(
                    each.recordings for each in self._plans.values() if each.known is key[0]
                ):
                    self.failures[plan.known] = reason
                plan.copies = max(len(plan.recordings), 1)
            traceback.clear_frames(error.__traceback__)
        with self._lock:
            if is_done:
                plan.demand, plan.is_urgent = 0, False
                self._wanted.pop(plan, None)
        return None

    def _prepare(self, plan: TorchPlan) -> bool:
        known, length, size = plan.key
        if known.skip_reason:
            return True
        proof, asked = known.proof(length, size), plan.asked
        if proof.not_recordable:
            raise NotRecorded(proof.not_recordable)
        plan.cuts, plan.largest = known.cuts_for(length) if length else None, proof.largest
        joined = {rows for rows in asked - {size} if not known.why_not_joined(length, size, rows)}
        plan.row_counts = joined
        is_unpadded = length and known.example.layout.padding_reason
        if is_unpadded or not (joined or size in asked):
            return asked is plan.asked
        if not plan.recordings:
            plan.copies = max(min(plan.copies, _FIRST_COPIES // max(proof.largest, 1)), 1)
        if (before := len(plan.recordings)) < min(plan.copies, self.max_lanes):
            self._record(plan, self._lane_for(plan), self.learner.function)
            if len(plan.recordings) <= before:  # it has only taken the place of another
                raise NotRecorded(NO_MEMORY)
        return len(plan.recordings) >= min(plan.copies, self.max_lanes) and asked is plan.asked

    def _lane_for(self, plan: TorchPlan) -> recorder.Lane:
        """Light shapes start on different lanes, to run side by side. Heavy ones share memory.

        Lane 0 is a single row's first choice and a batch's last, so it seldom waits behind one.
        """
        order = deque(range(1, self.max_lanes))
        first = len(self._first_lanes) if plan.largest < _LIGHT else 0
        order.rotate(-self._first_lanes.setdefault(plan.key[:2], first))
        order.insert(0 if plan.size == 1 else len(order), 0)
        taken = [self.lanes.index(each.lane) for each in plan.recordings]
        at = next(at for at in order if at not in taken)
        while len(self.lanes) <= at:
            self.lanes.append(recorder.Lane(self._device))
        return self.lanes[at]

    def _record(self, plan: TorchPlan, lane: recorder.Lane, function: Any) -> None:
        """It takes the place of any that the plan has on that lane."""
        known, length, size = plan.key
        call, proof, used = known.example_at(length, size), known.proof(length, size), self.memory()
        self.cache.budget = recorder.make_room(self._device, used, self._max_memory)
        others = [each for each in plan.recordings if each.lane is not lane]
        fits = (arena := lane.arena()) and proof.largest <= arena.largest
        is_extra = others and len(others) == len(plan.recordings)
        if not fits and 2 * proof.largest + (used if is_extra else 0) > self.cache.budget:
            raise NotRecorded(NO_MEMORY)
        expected = self._answer(plan.recordings[0] if plan.recordings else None, call)
        new = lane.call(lane.record, function, call, proof)
        new.held.append(self.learner.snapshot)
        if not self._agree(call, self._answer(new, call), expected):
            raise NotRecorded("its recording gave another answer")
        self.learner.notice_changes()
        with self._lock:
            if self._plans.get(plan.key) is plan:
                kept = [each for each in plan.recordings if each.lane is not lane]
                at = next((n for n, e in enumerate(plan.recordings) if e.lane is lane), len(kept))
                self.cache.add((*plan.key, at), new)
                self.failures.pop(known, None)
                self._follow_cache()
                self._is_tidy = False

    def _follow_cache(self) -> None:
        """It may have dropped some, and each plan's keys must stay numbered from 0."""
        held, found = self.cache.recordings, dict[Any, list[Any]]()
        for key in sorted(held, key=lambda each: each[3]):  # type: ignore[index]
            found.setdefault(key[:3], []).append(held.pop(key))  # type: ignore[index]
        for key, plan in self._plans.items():
            plan.recordings = found.get(key, [])
            held.update({(*key, at): each for at, each in enumerate(plan.recordings)})

    def _tidy(self) -> None:
        """Records one again whose arena has been outgrown, or that can have fused kernels."""
        function = self.learner.function if self.fused is None else self.fused
        plans = sorted(self._plans.copy().values(), key=lambda plan: -plan.largest)
        stale = [
            (p, each.lane) for p in plans for each in p.recordings if not each.is_current(function)
        ]
        self._is_tidy = not stale
        try:
            for plan, lane in stale[:1]:
                if function is self.fused:
                    self._compile(plan)
                self._record(plan, lane, function)
        except BaseException as error:
            if function is self.fused:
                _log.warning("A pool replays a model without fused kernels: %s", _explain(error))
            self._is_tidy, self.fused = self.fused is None, None

    def _compile(self, plan: TorchPlan) -> None:
        """For any number of rows and any length, so that one or two compilations serve all."""
        call = plan.known.example_at(plan.length, plan.size)
        inputs = [each.to(self._device) for each in call.tensors()]
        for at, each in enumerate(inputs if call.key is not None else ()):
            for axis in (0, 1) if plan.length and call.layout.pads[at] is not None else (0,):
                torch._dynamo.maybe_mark_dynamic(each, axis)
        with eager.as_its_caller(call, self._device):
            eager.forward_as_recorded(self.fused, call, inputs)

    def check(self, plan: TorchPlan) -> None:
        """After an update, which may have changed something that the guards cannot see."""
        if not plan.is_checked and (recordings := plan.recordings):
            call = plan.known.example_at(plan.length, plan.size)
            with suppress(Exception):
                answers = self._answer(recordings[0], call), self._answer(None, call)
                plan.is_checked = self._agree(call, *answers)
            if not plan.is_checked:
                self.learner.forget()

    def _answer(self, recording: Any, call: TorchCall) -> list[Any]:
        if recording is not None:
            return recording.lane.call(recording.run, [call])[0]  # type: ignore[no-any-return]
        inputs = [each.to(self._device) for each in call.tensors()]
        with eager.as_its_caller(call, self._device):
            result = eager.forward_as_recorded(self.learner.function, call, inputs)
        return [leaf.to(call.home) for leaf in Tree(result, True).leaves]

    def _agree(self, call: TorchCall, found: list[Any], right: list[Any]) -> bool:
        step = 8 * self.learner.step_of(call)
        ends = [
            (a[[0, -1]], b[[0, -1]]) if a.dim() and len(a) else (a, b) for a, b in zip(found, right)
        ]
        return len(found) == len(right) and all(agree(*pair, step, self._device) for pair in ends)

    def memory(self) -> int:
        return self.cache.memory()


def _explain(error: BaseException) -> str:
    if isinstance(error, (NotRecorded, NoTrial)):
        return str(error)
    if isinstance(error, torch.cuda.OutOfMemoryError) or getattr(error, "code", None) == 2:
        return NO_MEMORY
    text = str(error).partition("\n")[0]
    if "captur" in text:
        return MOVES_VALUES + where_raised(error)
    return f"recording it failed ({text:.120}){where_raised(error)}"
