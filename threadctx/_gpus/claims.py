"""Claims that bind: one for a whole process, or one for each thread of a pool."""

from __future__ import annotations

import logging
import math
import os
import threading
import weakref
from collections.abc import Sequence

from threadctx import _errors as errors
from threadctx._driver import cuda_api
from threadctx._driver.devices import Device
from threadctx._driver.devices import devices as visible_devices
from threadctx._follow.inheritance import inherit_in_threads
from threadctx._gpus import children, claiming, pool_start, probing, waiting
from threadctx._gpus.assignment import RoundRobin
from threadctx._locks import ForkSafeLock
from threadctx._scope import entries, registry
from threadctx._scope.binding import bind_thread
from threadctx._scope.scope import Binding, gpu_context

_LISTING_SECONDS = 5  # allowed for another thread's call, which may be listing the GPUs
_LATE = (
    "claim_gpu() took cuda%d, but cannot hide the other GPUs, because CUDA has started already. "
    "Whatever names cuda:0 may use a GPU that was not claimed, so claim earlier. %s"
)

_log = logging.getLogger("threadctx")
_lock = ForkSafeLock()
# The first GPU and the number of GPUs, by process, since a forked child claims for itself.
_claimed: dict[int, tuple[Binding, int]] = {}
_settled: set[int] = set()  # the processes in which binding has succeeded
_this_thread = threading.local()


def claim_gpu(
    devices: object = "all",
    *,
    per_gpu: int | None = None,
    min_free_memory: int | float | str = 0,
    timeout: float | None = None,
    count: int = 1,
    numbers: bool = False,
) -> Binding:
    """Take the least claimed of `devices` on this host for the life of the process, and bind to it.

        with multiprocessing.Pool(8, initializer=claim_gpu) as pool: ...

    It binds this thread and later ones. If CUDA has not started, the process then sees that GPU
    alone, as cuda0. Calling again returns the same Binding, whatever the options, and binds the
    calling thread if it is unbound. A GPU that is listed twice takes twice as many claims, and one
    that cannot create a context is skipped. Initialises CUDA once it has a GPU.

    It waits, with no context, for a GPU that has fewer than `per_gpu` claims and has
    `min_free_memory` free: bytes, or text such as "8GiB". After `timeout` seconds it raises
    TimeoutError. With `count` it takes that many GPUs at once, and binds to the first. `numbers`
    writes nvidia-smi's numbers in CUDA_VISIBLE_DEVICES, in place of UUIDs.

    "8G" means "8GiB", and "500 MB" is also accepted. A wait of over 2 seconds logs the holders
    once. Asking for more GPUs than are listed, or with no timeout for more memory than they have,
    raises DeviceError.

    If the context cannot be created, the claim stays and the next call tries again. If it fails as
    the initializer of a multiprocessing.Pool, which would replace the worker for ever, each task
    tries again and fails with its error.
    """

    def claim() -> Binding:
        terms = waiting.Terms(per_gpu, min_free_memory, timeout, count)
        return claim_for_process(devices, terms, narrow=True, numbers=numbers)

    return pool_start.initialize(claim_gpu, claim)


def claim_for_process(
    devices: object, terms: waiting.Terms, *, narrow: bool, numbers: bool = False
) -> Binding:
    patience = math.inf if terms.timeout is None else terms.timeout + _LISTING_SECONDS
    if not _lock.acquire(timeout=min(patience, threading.TIMEOUT_MAX)):
        raise TimeoutError("Another thread of this process is still waiting for its GPU.")
    try:
        if os.getpid() not in _claimed:
            _claim(children.gpus_of(devices), terms, narrow, numbers)
    finally:
        _lock.release()
    if terms.count > (count := _claimed[os.getpid()][1]):
        raise errors.DeviceError(
            f"This process has claimed {count} already, and cannot add to that. "
            f"Give count={terms.count} in its first claim."
        )
    return bind_process()


def _claim(gpus: list[Device], terms: waiting.Terms, narrow: bool, numbers: bool) -> None:
    if set(gpus) != {children.CPU} and cuda_api.forked_late():
        raise errors.fork_error()
    is_late = children.cuda_initialized()
    gives_context = probing.gives_context if narrow and not is_late else probing.gives_context_here
    with waiting.wait_for(gpus, terms, gives_context).closed_on_error() as claim:
        if narrow and not children.cuda_initialized():
            children.narrow_this_process(children.edits_for(claim.gpus, os.environ, numbers))
        elif narrow and claim.gpu != children.CPU and len(visible_devices()) > terms.count:
            _log.warning(_LATE, claim.gpu.index, _who_started_cuda())
    adopt(claim.gpu, terms.count)


def _who_started_cuda() -> str:
    if starter := cuda_api.starters and cuda_api.starters[0]():
        return f"It was started by {starter}"
    if cuda_api.started_at:
        return f"It was started at {cuda_api.started_at[0]}."
    return "To see the line that started it, run the program with `threadctx run --watch`."


def adopt(gpu: Device, count: int = 1) -> Binding:
    """Makes `gpu`, which has been claimed for this process, what `claim_gpu` returns."""
    # By UUID, which holds even if the program changes CUDA_VISIBLE_DEVICES before CUDA starts.
    binding = gpu_context(gpu.uuid)
    _claimed[os.getpid()] = binding, count
    return binding


def bind_process() -> Binding:
    """Binds this thread, unless it is on that GPU already, and threads that start later."""
    binding, _ = _claimed[os.getpid()]
    is_repeat = os.getpid() in _settled  # on a repeat, a thread keeps a GPU that it chose
    if not entries.is_bound() or not (is_repeat or entries.bound_device() == binding.device):
        bind_thread(binding)
    if not is_repeat:
        _settled.add(os.getpid())
        inherit_in_threads()
        for adapter in registry.active():
            adapter._after_claim(binding)
    return binding


class ThreadClaims:
    """Claims a GPU for each thread that asks, until that thread ends."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        self._gpus, self._all = children.gpus_of(bindings), RoundRobin(bindings)
        pairs = list(zip(self._gpus, bindings))
        self._contexts = {
            gpu: RoundRobin([binding for its_gpu, binding in pairs if its_gpu == gpu])
            for gpu in self._gpus
        }

    def binding(self) -> Binding:
        """Another GPU stands in while the thread's own is failing."""
        mine: dict[ThreadClaims, _Held] = vars(_this_thread).setdefault("claims", {})
        if self not in mine or not mine[self].claim.is_open:
            claim = claiming.take(self._gpus, threading.get_native_id())
            mine[self] = _Held(claim, self._contexts[claim.gpu].next_gpu())
        held = mine[self]
        held.current = self._all.working(held.assigned, held.current)
        return held.current


class _Held:
    def __init__(self, claim: claiming.Claim, binding: Binding) -> None:
        self.claim, self.assigned, self.current = claim, binding, binding
        weakref.finalize(self, claim.close)


claim_gpu.__module__ = "threadctx"
