"""The plugin's checks. Each starts before a test, and returns a function that gives its verdict."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Optional

import threadctx
from threadctx._driver import cuda_api
from threadctx._scope import entries

if TYPE_CHECKING:
    import pytest

    from threadctx._watch.watching import Watch

Verdict = Callable[[], Optional[str]]


def _stack() -> list[int]:
    """The thread's contexts, bottom first. The driver shows them only to one who pops them."""
    handles: list[int] = []
    while cuda_api.current_context() is not None:
        handles.insert(0, cuda_api.pop_context())
    return _push_living(handles)


def _push_living(handles: list[int]) -> list[int]:
    living = []
    for handle in handles:
        try:
            cuda_api.push_context(handle)
        except threadctx.DriverError:
            continue
        living.append(handle)
    return living


def _no_leaked_context(marker: pytest.Mark) -> Verdict:
    before, was_bound = _stack(), entries.is_bound()

    def verdict() -> str | None:
        after = _stack()
        if after == before:
            return None
        if not was_bound:
            entries.unbind_thread()
        while cuda_api.current_context() is not None:
            cuda_api.pop_context()
        _push_living(before)
        return (
            f"The test changed its thread's CUDA context stack: {len(before)} entries before, "
            f"{len(after)} after. Balance each push with a pop, or use `with gpu_context(...)`."
        )

    return verdict


@functools.cache
def watch_every_gpu() -> Watch:
    """What is allowed is read afterwards: it may be a name that the test gives to Theano."""
    from threadctx._watch.allowances import Allowance
    from threadctx._watch.watching import Watch, ignore

    return Watch(Allowance(lambda device, when: False, "only_gpus does not allow"), ignore, ignore)


def _only_gpus(marker: pytest.Mark) -> Verdict:
    watch = watch_every_gpu()

    def verdict() -> str | None:
        found = watch.strays
        if not cuda_api.initialized_here():
            return None
        allowed = {threadctx.gpu_context(target).device for target in marker.args}
        strays = [stray for stray in found if stray.device not in allowed]
        numbers = sorted(({stray.device for stray in strays} | _simulators_record()) - allowed)
        if not numbers:
            return None
        names = ", ".join(f"cuda{number}" for number in numbers)
        summary = f"The test created a context on {names}, which only_gpus does not allow."
        return "\n\n".join([summary, *map(str, strays)])

    return verdict


def _simulators_record() -> set[int]:
    """The GPUs that have ever had a context, even one that ended before the watch began."""
    if not cuda_api.describe_driver()[1]:
        return set()
    import ctypes

    created = ctypes.CDLL("libcuda.so.1").threadctx_sim_contexts_created
    return {device.index for device in threadctx.devices() if created(device.index)}


def _no_cuda_init(marker: pytest.Mark) -> Verdict:
    already = threadctx.cuda_initialized()

    def verdict() -> str | None:
        if not threadctx.cuda_initialized():
            return None
        culprit = "An import or a fixture of the test" if already else "The test"
        return (
            f"{culprit} initialised CUDA, so a fork after it could not use the GPU. "
            "`threadctx doctor --import MODULE` finds an import that does."
        )

    return verdict


BY_MARKER: dict[str, Callable[[pytest.Mark], Verdict]] = {
    "no_cuda_init": _no_cuda_init,
    "no_leaked_context": _no_leaked_context,
    "only_gpus": _only_gpus,
}
