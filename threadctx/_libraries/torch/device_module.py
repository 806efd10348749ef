"""The model on one device, and what is known of its behaviour."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

from threadctx._driver import streams
from threadctx._libraries.torch import eager
from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.snapshots import Snapshot
from threadctx._libraries.torch.tracing import Tracer
from threadctx._libraries.torch.trees import Tree
from threadctx._locks import ForkSafeLock

NOT_TRACED_YET = "the model was still being traced"
_MAX_BACKOFF, _MAX_SHAPES = 1024, 4096


class DeviceModule:
    """The user's module, or its copy on another GPU. Its Python code runs for one call at a time.

    It `is_pure` once a watched call has done nothing but compute. Until then `skip_reason` says why
    not. `epoch` counts the changes after which nothing that was learnt or recorded holds.
    """

    def __init__(self, module: Any, device: Any, *, for_replay: bool) -> None:
        self.module, self.device, self._for_replay = module, device, for_replay
        self.lock = ForkSafeLock()
        self.snapshot: Snapshot | None = None
        self._code: dict[Any, dict[str, Any]] = {}
        self.epoch = 0
        self.forget()

    def forget(self) -> None:
        with self.lock:
            self.snapshot, self.is_pure, self.is_stateless = None, False, False
            self.skip_reason: str | None = NOT_TRACED_YET
            # For each layout and size that was watched: why not to record it, and what it read.
            self.recordable_shapes: dict[Hashable, tuple[str | None, list[Any]]] = {}
            self._backoff = self._calls_until_trace = 0
            self.epoch += 1

    def notice_changes(self) -> None:
        if (snapshot := self.snapshot) is not None and snapshot.first_change():
            with self.lock:  # a running call may have changed something, and will put it back
                if self.snapshot is not None and self.snapshot.first_change():
                    self.forget()

    def notice_update(self) -> None:
        self._calls_until_trace = 0

    def is_worth_tracing(self) -> bool:
        return self._calls_until_trace <= 0

    def run(
        self, calls: Sequence[TorchCall], size: int, key: Hashable, *, traces: bool
    ) -> list[Any]:
        """With `traces`, it watches the call if there is something to learn, or to clear `key`."""
        call = calls[0]
        with eager.settings(call.autocast, self.device, call.home):
            # An ordinary copy or wait would invalidate a capture that another thread has begun.
            relaxed = streams.relaxed if self.device.type == "cuda" else _call
            inputs = relaxed(eager.join, calls, size, self.device)
            forward = partial(relaxed, eager.forward, self.module, call, inputs)
            with self.lock:
                self._calls_until_trace -= 1
                is_due = (
                    key not in self.recordable_shapes
                    if self.is_pure
                    else self._calls_until_trace < 0
                )
                is_free = sys.getprofile() is None or callable(sys.getprofile())
                result = (
                    self._trace(forward, key, inputs)
                    if traces and is_due and is_free
                    else forward()
                )
            return relaxed(eager.split, calls, size, result, self.device)

    def _take_snapshot(self) -> Snapshot:
        is_weight = (lambda tensor: False) if self._for_replay else (lambda tensor: True)
        return Snapshot(self.module, self._code, is_weight, for_replay=self._for_replay)

    def _trace(self, forward: Any, key: Hashable, inputs: list[Any]) -> Any:
        self.notice_changes()
        before, seen = self.snapshot or self._take_snapshot(), Tracer()
        states = before.random_state()
        result = forward() if before.effects or before.is_compiled else seen.watch(forward)
        seen.note_use(Tree(result, True).leaves)
        change = before.first_change()
        effects = (
            before.effects
            or seen.effects
            or (change and f"it changes {change.replace('._modules', '')}")
        )
        draws = seen.draws or (
            "it draws random numbers" if before.random_state() != states else None
        )
        is_new = bool(seen.code.keys() - self._code.keys())
        self._code.update(seen.code)
        if change:
            self.recordable_shapes, self.epoch = {}, self.epoch + 1
        self.snapshot = None if change else self._take_snapshot() if is_new else before
        if effects or draws:
            # It may only have filled a cache or logged once, so it is watched again, ever later.
            self.is_pure, self.is_stateless, self.skip_reason = (
                False,
                not (effects or is_new),
                effects or draws,
            )
            self._calls_until_trace, self._backoff = (
                self._backoff,
                min(2 * self._backoff + 1, _MAX_BACKOFF),
            )
        elif not is_new:  # or the new code's globals had no guards during the call
            self.is_pure, self.is_stateless, self.skip_reason = True, True, None
            if len(self.recordable_shapes) >= _MAX_SHAPES:
                del self.recordable_shapes[next(iter(self.recordable_shapes))]
            read = [t for t in seen.read.values() if not any(t is each for each in inputs)]
            self.recordable_shapes[key] = (
                before.blind_spot or seen.host_copy,
                read if self._for_replay else [],
            )
        return result


def _call(function: Any, *args: Any) -> Any:
    return function(*args)
