"""The plugin's checks. Each runs to its first `yield` before a test, and then yields problems."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import threadctx
from threadctx._driver import cuda_api
from threadctx._scope import entries

if TYPE_CHECKING:
    import pytest

    from threadctx._watch.watching import Watch


def _stack() -> list[int]:
    """The thread's contexts, bottom first. The driver shows them only to one who pops them."""
    return _push_living(_pop_all())


def _pop_all() -> list[int]:
    return [cuda_api.pop_context() for _ in iter(cuda_api.current_context, None)][::-1]


def _push_living(handles: list[int]) -> list[int]:
    living = []
    for handle in handles:
        with suppress(threadctx.DriverError):
            cuda_api.push_context(handle)
            living.append(handle)
    return living


def _no_leaked_context(marker: pytest.Mark) -> Iterator[str]:
    before, was_bound = _stack(), entries.is_bound()
    yield ""
    if (after := _stack()) == before:
        return
    if not was_bound:
        entries.unbind_thread()
    _pop_all()
    _push_living(before)
    yield (
        f"The test changed its thread's CUDA context stack: {len(before)} entries before, "
        f"{len(after)} after. Balance each push with a pop, or use `with gpu_context(...)`."
    )


@functools.cache
def watch_every_gpu() -> Watch:
    """What is allowed is read afterwards: it may be a name that the test gives to Theano."""
    from threadctx._watch.allowances import Allowance
    from threadctx._watch.watching import Watch, ignore

    return Watch(Allowance(lambda device, when: False, "only_gpus does not allow"), ignore, ignore)


def _only_gpus(marker: pytest.Mark) -> Iterator[str]:
    watch = watch_every_gpu()
    yield ""
    if not cuda_api.initialized_here():
        return
    found = watch.strays
    allowed = {threadctx.gpu_context(target).device for target in marker.args}
    if strays := [stray for stray in found if stray.device not in allowed]:
        names = ", ".join(sorted({f"cuda{stray.device}" for stray in strays}))
        summary = f"The test created a context on {names}, which only_gpus does not allow."
        yield "\n\n".join([summary, *map(str, strays)])


def _no_cuda_init(marker: pytest.Mark) -> Iterator[str]:
    culprit = "An import or a fixture of the test" if threadctx.cuda_initialized() else "The test"
    yield ""
    if threadctx.cuda_initialized():
        yield (
            f"{culprit} initialised CUDA, so a fork after it could not use the GPU. "
            "`threadctx doctor --import MODULE` finds an import that does."
        )


BY_MARKER: dict[str, Callable[[pytest.Mark], Iterator[str]]] = {
    "no_cuda_init": _no_cuda_init,
    "no_leaked_context": _no_leaked_context,
    "only_gpus": _only_gpus,
}
