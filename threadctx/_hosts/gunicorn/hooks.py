"""gunicorn's hooks: the master chooses each worker's GPU, and the worker takes it."""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterable
from multiprocessing.sharedctypes import RawValue
from typing import Any

from threadctx._driver.devices import Device
from threadctx._errors import DriverError, ForkError, ThreadCtxError
from threadctx._gpus import children, claiming, claims, health, workers
from threadctx._hosts.gunicorn import retiring
from threadctx._patching.import_hook import when_imported
from threadctx._patching.patches import patch, wrap
from threadctx._scope.scope import Binding

_Hook = Callable[[Any, Any], None]


class _WorkerStatus(ctypes.Structure):
    """In shared memory: how the latest worker on a GPU fared, until the master has read it."""

    _fields_ = (("is_new", ctypes.c_bool), ("code", ctypes.c_int), ("text", ctypes.c_char * 1024))


_statuses: dict[Device, Any] = {}
_latest: tuple[object, bool]  # the options of the latest hooks, for dirty workers


def make_hooks(devices: object = "all", *, numbers: bool = False) -> tuple[_Hook, _Hook]:
    """`pre_fork` and `post_fork` hooks that give each worker one of `devices`, as cuda0.

    The split stays even through `max_requests`, HUP, TTIN and TTOU, and a tie goes to the GPU with
    the fewest claims. Dirty workers have a split of their own. Each worker's settings build on any
    CUDA_VISIBLE_DEVICES and THEANO_FLAGS in `--env`, and `numbers` is as for `child_env`.

    The sync, gthread, gevent, asgi and uvicorn workers are checked for a sticky CUDA error after
    each request, and other kinds at each heartbeat.

    For example, in gunicorn.conf.py:

        pre_fork, post_fork = make_hooks(["cuda0", "cuda1"])
    """
    global _latest
    _latest = devices, numbers

    def choose_gpu(server: Any, worker: Any) -> None:
        """In the master: picks the new worker's GPU, and keeps the split even.

        For example, this sets both hooks:

            gunicorn -c python:threadctx.integrations.gunicorn app:app
        """
        # On HUP the oldest workers are about to go, so only those that will stay count.
        staying = _newest(server, server.num_workers - 1)
        worker._threadctx_gpu = _choose(devices, staying, server.num_workers)
        _scale_down_evenly(server.cfg, devices)

    def take_gpu(server: Any, worker: Any) -> None:
        """In the worker: claims that GPU, hides the others, and binds. Initialises CUDA.

        For example, this sets both hooks:

            gunicorn -c python:threadctx.integrations.gunicorn app:app
        """
        if not hasattr(worker, "_threadctx_gpu"):
            raise ThreadCtxError("threadctx's post_fork hook needs its pre_fork too. Set both.")
        listeners = _own_listeners(server, worker)
        for listener in listeners:  # or the kernel would queue connections while this worker waits
            listener.shutdown(socket.SHUT_RD)
        binding = _take(worker, worker._threadctx_gpu, numbers)
        for listener in listeners:
            listener.listen(worker.cfg.backlog)
        retiring.watch(worker, binding)

    return choose_gpu, take_gpu


def _own_listeners(server: Any, worker: Any) -> list[Any]:
    """The TCP sockets that --reuse-port opens for one worker. Those of fd:// are shared."""
    if not worker.cfg.reuse_port or server.LISTENERS or int in map(type, worker.cfg.address):
        return []
    return [each for each in worker.sockets if each.family != socket.AF_UNIX]


def _newest(server: Any, count: int) -> list[Any]:
    return sorted(server.WORKERS.values(), key=lambda worker: -worker.age)[:count]


def _gpus_of(staying: Iterable[Any]) -> list[Any]:
    return [getattr(worker, "_threadctx_gpu", None) for worker in staying]


def _scale_down_evenly(settings: Any, devices: object) -> None:
    users_hook = settings.nworkers_changed

    def make_oldest(server: Any, new: int, old: int | None) -> None:
        """gunicorn ends its oldest worker, so one on a crowded GPU is given that age."""
        for count in range(old or 0, new, -1):
            staying, gpus = _newest(server, count), children.gpus_of(devices)
            held = _gpus_of(staying)
            crowded = workers.most_held(gpus, held, among=set(held) & set(gpus))
            for worker in [each for each, gpu in zip(staying, held) if gpu in crowded][-1:]:
                worker.age, staying[-1].age = staying[-1].age, worker.age
        users_hook(server, new, old)

    if getattr(users_hook, "__module__", None) != __name__:
        settings.set("nworkers_changed", make_oldest)


def _choose(devices: object, staying: Iterable[Any], size: int) -> Device:
    if children.cuda_initialized():
        raise ForkError(
            "CUDA is initialised in gunicorn's master process, so its workers could not use a "
            "GPU. Drop --preload, or move that work into a load_once function (`threadctx "
            "doctor --import MODULE` finds it)."
        )
    gpus, held = children.gpus_of(devices), _gpus_of(staying)
    for gpu in gpus:
        _read_status(gpu)
    gpus = workers.open_to_another(gpus, held, size) or gpus  # gunicorn starts it regardless
    claim = claiming.take(workers.least_held(gpus, held))
    claim.close()  # the worker claims it again, since no hook of ours sees a worker end
    return claim.gpu


def _read_status(gpu: Device) -> None:
    if gpu not in _statuses:
        _statuses[gpu] = RawValue(_WorkerStatus)
    if (status := _statuses[gpu]).is_new and status.code:
        text = status.text.decode(errors="replace")
        health.set_aside(gpu.index, DriverError(text, status.code, "", "cuDevicePrimaryCtxRetain"))
    elif status.is_new:
        health.failures.pop(gpu.index, None)  # the worker has logged its return
    status.is_new = False


def _take(worker: Any, gpu: Device, numbers: bool) -> Binding:
    status, was_failing = _statuses[gpu], gpu.index in health.failures
    _wait_out_delay(worker, gpu)
    edits = children.edits_for([gpu], os.environ, numbers)
    children.narrow_this_process(edits)
    _keep_from_env_option(worker, dict(edits))
    claims.adopt(gpu)
    try:
        claiming.take([gpu])
        binding = claims.bind_process()
    except ThreadCtxError as error:
        status.code, status.text = getattr(error, "code", 999), os.fsencode(str(error))[:1000]
        status.is_new = True
        sys.exit(1)  # raising would be a failure to boot, for which gunicorn stops the whole server
    status.code, status.is_new = 0, True
    if was_failing:
        health.log_return(gpu.index)
    return binding


def _wait_out_delay(worker: Any, gpu: Device) -> None:
    """A worker in the place of a failing GPU accepts no request until it has tried that again."""
    while wait := health.wait_for(gpu.index):
        for stop in (signal.SIGTERM, signal.SIGQUIT, signal.SIGINT):  # still the master's handlers
            signal.signal(stop, lambda *_: sys.exit())
        worker.notify()
        time.sleep(min(wait, 0.5))


@patch("gunicorn", "a worker's --env settings", essential=True)
def _keep_from_env_option(worker: Any, names: Iterable[str]) -> None:
    """With our hooks, they leave the variables of the worker's GPU alone.

    The master has applied these settings already. The worker would apply them again, over ours.
    """
    others = [entry for entry in worker.cfg.raw_env if entry.partition("=")[0] not in names]
    worker.cfg.set("raw_env", others)


@patch("gunicorn", "dirty workers", essential=True)
def _serve_dirty_workers() -> None:
    """With our hooks, each gets a GPU, and is replaced after a sticky CUDA error.

    Dirty workers have an arbiter of their own, and no hook runs in them before their apps load.
    """
    from gunicorn.dirty.arbiter import DirtyArbiter
    from gunicorn.dirty.worker import DirtyWorker

    gpu: Device | None = None

    def spawn(spawn_worker: Any, arbiter: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal gpu
        hooks = (arbiter.cfg.settings[name] for name in ("pre_fork", "post_fork"))
        if all(hook.get() is not hook.default for hook in hooks):  # our hooks are in use
            gpu = _choose(_latest[0], arbiter.workers.values(), arbiter.cfg.dirty_workers)
        if pid := spawn_worker(arbiter, *args, **kwargs):
            arbiter.workers[pid]._threadctx_gpu = gpu
        return pid

    def start(init_process: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
        if gpu is not None:
            worker._threadctx_check = retiring.checker(worker, _take(worker, gpu, _latest[1]))
        return init_process(worker, *args, **kwargs)

    async def handle(handle_request: Any, worker: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = await handle_request(worker, *args, **kwargs)
        if gpu is not None:
            worker._threadctx_check()
        return result

    wrap(DirtyArbiter, "spawn_worker", spawn)
    wrap(DirtyWorker, "init_process", start)
    wrap(DirtyWorker, "handle_request", handle)


# gunicorn.dirty is not imported here: it loads asyncio, which gevent must patch first.
when_imported("gunicorn.dirty", lambda module: _serve_dirty_workers())
