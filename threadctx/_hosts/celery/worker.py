"""Sets up a Celery worker's pool, of whichever kind, to run its tasks on GPUs."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import bootsteps, signals
from celery.concurrency import prefork, solo
from celery.worker import state

from threadctx._errors import ForkError, ThreadCtxError
from threadctx._gpus import children, ledger
from threadctx._gpus.claims import ThreadClaims
from threadctx._gpus.sticky_errors import sticky_error
from threadctx._hosts.celery.prefork import GpuChildren, childs_binding
from threadctx._hosts.celery.tasks import bind_bodies, run_delivered
from threadctx._patching.patches import patch, replace
from threadctx._scope.scope import Binding, gpu_context
from threadctx._scope.targets import parse_many

_SPAWN_SECONDS = 120.0  # a spawned child imports the whole app before it counts as started

_log = logging.getLogger("threadctx.integrations.celery")


def use_gpus(app: Any, devices: object = "all", *, numbers: bool = False) -> None:
    """Assign `devices` to the app's worker processes or threads, and run its tasks bound.

    A prefork child sees only its own GPU, as cuda0. Nothing happens until a worker starts,
    so a client with no GPU can import the app. `numbers` is as for `child_env`.

    A replacement child takes the GPU that was freed. Scaling down ends idle children on the most
    claimed GPUs, and waits while those are busy. Children that Celery spawns get 120 seconds to
    start. A task that another calls directly runs in its caller's scope, and under the solo pool
    `worker_process_init` runs bound.

    For example:

        use_gpus(Celery("tasks"), ["cuda0", "cuda1"])
    """

    class GpuWorkers(bootsteps.Step):  # type: ignore[misc]
        # Every step is constructed before the pool is created. Unlike a signal, it may raise.
        def __init__(self, worker: Any, **options: Any) -> None:
            _set_up(worker, devices, numbers)

    steps = app.steps["worker"]
    steps -= {step for step in steps if getattr(step, "__module__", None) == __name__}
    steps.add(GpuWorkers)


@patch("celery", "the worker's pool class", essential=True)
def _set_up(worker: Any, devices: object, numbers: bool) -> None:
    """With `use_gpus`, each worker gets its GPU, and tasks' hooks run bound."""
    bindings = parse_many(devices)
    gpus = children.gpus_of(bindings)
    ledger.Ledger().close()  # an unusable folder stops the worker now, and not each task
    task_pool = worker.pool_cls
    members: dict[str, object] = {"__module__": task_pool.__module__}
    if issubclass(task_pool, prefork.TaskPool):
        _avoid_late_fork(worker)
        run = partial(run_delivered, childs_binding)
        settings = {"gpus": gpus, "numbers": numbers}
        for name in ("Pool", "BlockingPool"):
            members[name] = type(name, (GpuChildren, getattr(task_pool, name)), settings)
    elif task_pool.is_green:
        raise ThreadCtxError(
            "Greenlets share one thread, and so one CUDA context. Start the worker with "
            "--pool=prefork, threads or solo."
        )
    else:
        bindings = [children.keeping_own_context(binding) for binding in bindings]
        own_binding = ThreadClaims(bindings).binding
        bind_bodies(worker.app, own_binding)
        run = partial(_run_in_worker, own_binding, bindings)
        if issubclass(task_pool, solo.TaskPool):
            members["__init__"] = _announcing_bound(task_pool.__init__, own_binding)

    def apply_async(pool: Any, target: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return task_pool.apply_async(pool, partial(run, target), *args, **options)

    members["apply_async"] = apply_async
    replace(worker, "pool_cls", type(task_pool.__name__, (task_pool,), members))


def _avoid_late_fork(worker: Any) -> None:
    if children.cuda_initialized() and getattr(worker, "pool_start_method", None) != "spawn":
        if not hasattr(worker, "pool_start_method"):
            raise ForkError(
                "CUDA was initialised while the app was imported, so forked Celery children could "
                "not use a GPU. Move that into a task or a load_once function (`threadctx doctor "
                "--import MODULE` finds it), use --pool=threads, or upgrade to Celery 5.7, which "
                "can spawn its children."
            )
        _log.warning("CUDA is initialised in the worker's parent, so its children are spawned.")
        worker.pool_start_method = "spawn"
    if getattr(worker, "pool_start_method", None) == "spawn":
        conf = worker.app.conf
        conf.worker_proc_alive_timeout = max(conf.worker_proc_alive_timeout, _SPAWN_SECONDS)


def _announcing_bound(
    make_pool: Callable[..., None], own_binding: Callable[[], Binding]
) -> Callable[..., None]:
    """The solo pool sends worker_process_init as it is made, and apps load their models there."""

    def make_bound(*args: Any, **kwargs: Any) -> None:
        with own_binding() if signals.worker_process_init.receivers else gpu_context("cpu"):
            make_pool(*args, **kwargs)

    return make_bound


def _run_in_worker(
    own_binding: Callable[[], Binding], gpus: list[Binding], /, *args: Any, **kwargs: Any
) -> Any:
    """After a sticky error the worker stops, since it has no child to replace."""
    try:
        return run_delivered(own_binding, *args, **kwargs)
    finally:
        if error := next(filter(None, map(sticky_error, gpus)), None):
            _log.critical("%s This worker is stopping.", error)
            state.should_stop = os.EX_SOFTWARE
