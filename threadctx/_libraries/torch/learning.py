"""Learns what a module does, from watched calls and trials. It runs on the model's thread."""

from __future__ import annotations

import contextvars
import gc
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from threadctx._errors import ThreadCtxError
from threadctx._libraries.torch import eager
from threadctx._libraries.torch.arguments import Describer, Layout, TorchCall
from threadctx._libraries.torch.proofs import NOT_WATCHED, KnownLayout, NoTrial, Proof
from threadctx._libraries.torch.snapshots import Snapshot, forward_code
from threadctx._libraries.torch.tracing import Stopped, Tracer
from threadctx._libraries.torch.trees import Tree

_MAX_LAYOUTS = 256
_MAX_TRIALS = 3  # each may meet new code, whose globals had no guards while it ran


class Learner:
    """All that it knows holds for as long as `snapshot` does. `on_change()` hears when it ends."""

    def __init__(
        self, module: Any, device: Any, describer: Describer, on_change: Callable[[], None]
    ) -> None:
        self.module, self._device, self._describer = module, device, describer
        self._on_change, self._code = on_change, forward_code(module)
        self.function: Callable[..., Any] = module
        self.layouts: dict[Layout, KnownLayout] = {}
        self.snapshot: Snapshot | None = self._take_snapshot()

    def _take_snapshot(self) -> Snapshot:
        is_on_cpu = self._device.type == "cpu"
        snapshot = Snapshot(self.module, self._code, lambda tensor: is_on_cpu)
        known = self._describer.locals
        known += [each for each in snapshot.locals if not any(each is other for other in known)]
        return snapshot

    def has_changed(self) -> bool:
        return (snapshot := self.snapshot) is not None and bool(snapshot.guards.first_change())

    def notice_changes(self) -> None:
        if self.has_changed():
            self.forget()

    def forget(self) -> None:
        self._on_change()
        for known in list(self.layouts.values()):
            known.forget()
        self.snapshot = None

    def known(self, layout: Layout) -> KnownLayout:
        if layout not in self.layouts:
            if len(self.layouts) >= _MAX_LAYOUTS:
                del self.layouts[min(self.layouts, key=lambda each: each.sightings)]
            self.layouts[layout] = KnownLayout(self._try, self._device)
        return self.layouts[layout]

    def watch(self, call: TorchCall, args: Any, kwargs: Any, inputs: list[Any]) -> Any:
        """Makes a real call, once, and learns from it."""
        tracer, before = Tracer(inputs, self._device), Tree((args, kwargs), False)
        result, reason = self._trace(tracer, call, eager.forward, self.function, args, kwargs)
        call.kind.limits = tracer.indexes.limits(call.kind.limits)
        after = Tree((args, kwargs), False)
        is_same = [*map(id, before.leaves)] == [*map(id, after.leaves)]
        if not is_same or (before.spec != after.spec and not before.oddity):
            reason = "it changes its arguments"
        call.kind.is_watched = True
        call.kind.is_stateless = reason is None or (reason == tracer.draws and not tracer.effects)
        if call.layout is not None:
            known = self.known(call.layout)
            if reason is None:
                known.take_example(call)
                known.skip_reason = None
            elif reason is NOT_WATCHED:
                known.skip_reason = reason
            else:
                known.refuse(reason)
        self.check_locals(call)
        return result

    def check_indexes(self, call: TorchCall, args: Any, kwargs: Any, inputs: list[Any]) -> Any:
        tracer = Tracer(inputs, self._device)
        result = tracer.watch(partial(eager.forward, self.function, args, kwargs))
        call.kind.limits = tracer.indexes.limits(call.kind.limits)
        return result

    def check_locals(self, call: TorchCall) -> None:
        """A call brings its thread's values only of those that the model was known to read."""
        for local in self._describer.locals[len(call.locals or ()) :]:
            if _is_set_elsewhere(local):
                raise ThreadCtxError(
                    "The model reads a threading.local, and this call came before the pool knew "
                    "to bring its values along. Call again, or use a ContextVar."
                )

    def _try(self, call: TorchCall) -> Proof:
        """A trial, which is nobody's call."""
        for _ in range(_MAX_TRIALS):
            inputs = [each.to(self._device) for each in call.tensors()]
            tracer = Tracer(inputs, self._device, call.rows)
            run = eager.forward_as_recorded, self.function, call, inputs
            with eager.as_its_caller(call, self._device):
                result, reason = self._trace(tracer, call, *run)
            if reason is None:
                return Proof(tracer, result, call.rows, self.step_of(call))
            if reason is not NOT_WATCHED:
                break
        self.known(call.layout).refuse(str(reason))
        raise NoTrial(reason)

    def step_of(self, call: TorchCall) -> float:
        """That of the least exact dtype in the computation."""
        tensors = [*self.module.parameters(), *call.tensors()]
        dtypes = {each.dtype for each in tensors} | {call.settings[0] or torch.float32}
        return max(float(torch.finfo(each).eps) for each in dtypes if each.is_floating_point)

    def _trace(
        self, tracer: Tracer, call: TorchCall, run: Any, *args: Any
    ) -> tuple[Any, str | None]:
        """The result, and why the call is not known to do nothing but compute it."""
        before = self.snapshot or self._take_snapshot()
        states, context, result = before.random_state(), dict(contextvars.copy_context()), None
        try:
            result = tracer.watch(partial(run, *args))
            tracer.note_result(Tree(result, True).leaves)
        except Stopped:
            pass
        finally:
            if change := before.guards.first_change():
                self.forget()
        code = {} if tracer.python.has_imported else tracer.python.code
        is_new = tracer.python.has_imported or bool(code.keys() - self._code.keys())
        self._code.update(code)
        known = self._describer.variables
        known += [each for each in tracer.python.variables if each not in known]
        is_new |= not {*tracer.python.variables} <= {each for each, _ in call.settings[2:]}
        if is_new or not change:
            after = self._take_snapshot() if is_new else before
            self.snapshot = None if before.guards.first_change() and not change else after
            if self.snapshot is None:
                self.forget()
        if before.random_state() != states:
            tracer.draws = tracer.draws or "it draws random numbers"
        for variable, value in contextvars.copy_context().items():
            if context.get(variable, context) is not value and "threadctx" not in variable.name:
                change = f"the ContextVar {variable.name}"
        if change:
            tracer.effects = tracer.effects or f"it changes {change.replace('._modules', '')}"
        if not is_new and before.blind_spot:
            tracer.effects = tracer.effects or before.blind_spot.replace("._modules", "")
        return result, tracer.effects or tracer.draws or (NOT_WATCHED if is_new else None)


def _is_set_elsewhere(local: threading.local) -> bool:
    """Python keeps the threads' values in a dict of dicts, which only the collector shows."""
    tables = (each for each in gc.get_referents(local) if type(each) is dict)
    others = [each for table in tables for each in list(table.values()) if type(each) is dict]
    return any(each and each is not vars(local) for each in others)
