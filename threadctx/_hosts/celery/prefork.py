"""Gives each of Celery's prefork children a GPU, and replaces one that can no longer use it."""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from billiard.pool import EX_RECYCLE
from billiard.process import current_process
from celery.app import trace

from threadctx._driver.devices import Device
from threadctx._errors import DriverError
from threadctx._gpus import children, claiming, claims, health, probing, workers
from threadctx._gpus.children import EnvEdits
from threadctx._gpus.sticky_errors import sticky_error
from threadctx._hosts.celery import tasks
from threadctx._patching.patches import patch, wrap
from threadctx._scope.scope import Binding

_log = logging.getLogger("threadctx.integrations.celery")

_NO_CONTEXT = os.EX_UNAVAILABLE  # a child's exit status
_GAVE_NO_CONTEXT = DriverError(
    "A Celery child got no context there. The worker's log has the cause.",
    999,
    "CUDA_ERROR_UNKNOWN",
    "cuDevicePrimaryCtxRetain",
)


@dataclass
class _ChildConfig:
    """What the parent tells a child."""

    gpu: Device
    edits: EnvEdits
    has_alternatives: bool
    # When every GPU is failing, one child says so to the callers, until one may be tried again.
    refusal: DriverError | None = None
    refuses_until: float = 0


# In a child.
_binding: Binding
_config: _ChildConfig


def childs_binding() -> Binding:
    if _config.refusal is not None and time.monotonic() < _config.refuses_until:
        raise _config.refusal.with_traceback(None)
    try:
        _binding.handle  # noqa: B018
    except DriverError as error:
        if _config.has_alternatives:
            _log.error("%s This child is leaving.", error)
            tasks.is_leaving = True
        raise
    return _binding


class GpuChildren:
    """Mixed into billiard's pool. A child's claim is taken before it starts, and held here."""

    gpus: list[Device]
    numbers: bool
    _initializer: Any
    _pool: list[Any]
    _processes: int

    @functools.cached_property
    def _claims(self) -> dict[Any, claiming.Claim]:
        return {}

    def _create_worker_process(self, *args: Any, **kwargs: Any) -> Any:
        """Starts none in the place of a failing GPU. The pool asks again every few seconds."""
        self._release_leavers()
        if (claim := self._claim_gpu()) is None:
            return None
        edits = children.edits_for([claim.gpu], os.environ, self.numbers)
        config = _ChildConfig(claim.gpu, edits, len(set(self.gpus)) > 1)
        if wait := health.wait_for(claim.gpu.index):
            config.refusal = health.all_failing(gpu.index for gpu in self.gpus)
            config.refuses_until = time.monotonic() + wait
        initializer = self._initializer
        self._initializer = functools.partial(_start_child, initializer, config)
        # Set the variables now, since a spawned child imports the app before any hook runs.
        undo = children.apply(edits, os.environ)
        try:
            with claim.closed_on_error():
                child = super()._create_worker_process(*args, **kwargs)  # type: ignore[misc]
        finally:
            children.apply(undo, os.environ)
            self._initializer = initializer
        self._claims[child] = claim
        claim.rename(child.pid)
        return child

    def _claim_gpu(self) -> claiming.Claim | None:
        """The GPU with the fewest claims on the host, and then the fewest of these children."""
        for gpu in set(self.gpus):
            if gpu.index in health.failures and not health.wait_for(gpu.index):
                probing.gives_context(gpu)
        held = [claim.gpu for claim in list(self._claims.values())]
        gpus = workers.open_to_another(self.gpus, held, self._processes)
        if held and not gpus:
            return None
        return claiming.take(sorted(gpus or self.gpus, key=held.count))

    def _join_exited_workers(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super()._join_exited_workers(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._release_leavers()

    def shrink(self, n: int = 1) -> None:
        try:
            super().shrink(n)  # type: ignore[misc]
        finally:
            self._release_leavers()

    def _iterinactive(self) -> Iterator[Any]:
        """The children that shrinking may end. None while only those on emptier GPUs are idle."""
        while True:
            self._release_leavers()
            gpu_of = {child: claim.gpu for child, claim in list(self._claims.items())}
            crowded = workers.most_held(self.gpus, claiming.claimed(self.gpus), gpu_of.values())
            idle = super()._iterinactive()  # type: ignore[misc]
            child = next((each for each in idle if gpu_of.get(each) in crowded), None)
            if child is None:
                return
            yield child

    def _release_leavers(self) -> None:
        for child, claim in list(self._claims.items()):
            if child not in self._pool or getattr(child, "_controlled_termination", False):
                self._claims.pop(child, None)
                claim.close()
                if child.exitcode == _NO_CONTEXT:
                    failure = probing.failure(claim.gpu) or _GAVE_NO_CONTEXT
                    health.set_aside(claim.gpu.index, failure)


def _start_child(initializer: Any, config: _ChildConfig, app: Any, hostname: str) -> None:
    """Celery allows 4 s for this, so CUDA starts with the first task, which reports a failure."""
    global _binding, _config
    _binding, _config, edits = claims.adopt(config.gpu), config, config.edits
    children.narrow_this_process(edits)
    initializer(app, hostname)
    children.narrow_this_process(edits)  # again, in case a module that it imported undid it
    _binding = children.keeping_own_context(_binding)
    tasks.bind_bodies(app, childs_binding)
    for name, task in app.tasks.items():  # a tracer holds the function that it was built with
        task.__trace__ = trace.build_tracer(name, task, app.loader, hostname, app=app)
    _leave_after_sticky_error(current_process()._target)


@patch("celery", "a child's wait for a task")
def _leave_after_sticky_error(child: Any) -> None:
    """With `use_gpus`, a child is replaced after a sticky CUDA error, or if it gets no context.

    It leaves between tasks, when its result has been sent and it has taken no other.
    """

    def wait_unless_failed(wait: Any, /, *args: Any, **kwargs: Any) -> Any:
        if tasks.is_leaving:
            sys.exit(_NO_CONTEXT)
        if error := sticky_error(_binding, is_alone=True):
            _log.error("%s This child is being replaced.", error)
            sys.exit(EX_RECYCLE)
        return wait(*args, **kwargs)

    wrap(child, "wait_for_job", wait_unless_failed)
