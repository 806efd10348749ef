"""What the names of Theano's contexts mean, for each thread. Graphs hold names, not contexts."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any, Optional

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError
from threadctx._libraries.theano.compiling import compile_lock
from threadctx._libraries.theano.graphs import contexts, is_cuda
from threadctx._libraries.theano.locking import call_with
from threadctx._patching.patches import patch, replace, wrap
from threadctx._scope.scope import gpu_context
from threadctx._serving.locks import call_with_access

Name = Optional[str]  # None names the default context

# While a function is compiled for another GPU, Theano's "default context" is that one.
default_means: ContextVar[Name] = ContextVar("threadctx default", default=None)
# While a pool's copy is linked or called: the contexts that it has in place of the real ones.
replica_contexts: ContextVar[dict[Any, Any]] = ContextVar("threadctx replica", default={})  # noqa: B039
_in_compile_cache = ContextVar("threadctx cache", default=False)


class ScopeName(str):
    """The name of a context that a scope needed. It is saved as the default, to load anywhere."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # Theano checks that a key of its compile cache is equal to itself after pickling.
        return (str, (str(self),)) if _in_compile_cache.get() else (type(None), ())

    def __copy__(self) -> ScopeName:
        return self

    def __deepcopy__(self, memo: object) -> ScopeName:
        return self


class _Registry(dict[Name, Any]):
    def __contains__(self, name: object) -> bool:
        return super().__contains__(default_means.get() if name is None else name)

    def __getitem__(self, name: Name) -> Any:
        context = super().__getitem__(default_means.get() if name is None else name)
        return replica_contexts.get().get(context, context)


@patch("theano", "the registry of contexts", essential=True)
def install_registry() -> None:
    """Each thread and each copy in a pool gets the contexts that it needs."""
    home = sys.modules["theano.gpuarray.type"]
    replace(home, "_context_reg", _Registry(home._context_reg))
    wrap(
        sys.modules["theano.gof.cmodule"].ModuleCache,
        "module_from_key",
        lambda *args, **kwargs: call_with(_in_compile_cache, True, *args, **kwargs),
    )


def name_on(device: int) -> Name:
    """The name of Theano's context on a GPU, which is started if there is none."""
    found = _names_on(device) or call_with_access(
        compile_lock.access, _start_unless_started, device
    )
    return None if None in found else found[0]


def _names_on(device: int) -> list[Name]:
    named = list(contexts().items())
    return [name for name, context in named if gpu_context(context).device == device]


def _start_unless_started(device: int) -> list[Name]:
    if not _names_on(device):
        start(ScopeName(f"scope-cuda{device}"), f"cuda{device}")
    return _names_on(device)


def spelling_of(context: Any) -> str:
    """Theano's word for a context's device."""
    if is_cuda(context):
        return f"cuda{gpu_context(context).device}"
    return getattr(context, "dev", "opencl")


def start(name: Name, device: str) -> None:
    """Registers a context under `name`. Call it with the compile lock held."""
    gpuarray = sys.modules["theano.gpuarray"]
    started = gpuarray.init_dev.devmap
    for context in started.values():
        if spelling_of(context) == device:
            gpuarray.reg_context(name, context)  # init_dev would only announce the second name
            return
    if device.startswith("cuda"):
        cuda_api.primary_is_active(int(device[4:]))  # our error for an unknown GPU lists the others
        cuda_api.note_asked(int(device[4:]))
    try:
        gpuarray.init_dev(device, name)
    except Exception as error:
        started.pop(device, None)
        contexts().pop(name, None)
        raise ThreadCtxError(
            f"Theano could not start {device} ({error}). It needs free memory, a C++ compiler and, "
            "for CUDA, NVRTC and cuBLAS: `pip install nvidia-cudnn-cu13` (or -cu12) brings both."
        ) from error
