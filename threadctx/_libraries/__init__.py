"""All that we know of each library. A library's home here is imported only after the library."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from threadctx._patching.import_hook import when_imported
from threadctx._scope import hooks

# A library's module, and its adapter. Scopes enter them in this order.
_ADAPTERS = {
    "pygpu": "theano.pygpu:PygpuAdapter",
    "theano": "theano.adapter:TheanoAdapter",
    "theano.gpuarray": "theano.adapter:BackEndAdapter",
    "keras": "keras.adapter:KerasAdapter",
    "torch": "torch.adapter:TorchAdapter",
    "jax": "jax.adapter:JaxAdapter",
    "tensorflow": "tensorflow.adapter:TensorflowAdapter",
    "warp": "warp:WarpAdapter",
    "cuda.core": "cuda_core:CudaCoreAdapter",
    "pycuda.driver": "pycuda.adapter:PycudaAdapter",
    "cupy": "cupy:CupyAdapter",
    "numba.cuda": "numba:NumbaAdapter",
}
_WITH_PROFILERS = ("torch", "jax", "tensorflow")
# A library's module, and the doctor's check of it, which may take long or start a process.
_CHECKS = {"theano": "theano.checkup:problems", "tensorflow": "tensorflow.checkup:problems"}


def _call(path: str, *args: object) -> Any:
    home, _, name = path.partition(":")
    return getattr(import_module(f"{__name__}.{home}"), name)(*args)


def problems_of_installed() -> list[tuple[str, str]]:
    """Runs the check of each installed library, and gives each problem with its remedy."""
    from importlib.util import find_spec

    return [each for name, path in _CHECKS.items() if find_spec(name) for each in _call(path)]


def notice_profilers(give_way: Callable[[str], object]) -> None:
    """Has `give_way(library)` called before a profiler starts, or now if that cannot be seen."""

    def notice(name: str, library: Any) -> None:
        def start(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            give_way(name)
            return original(*args, **kwargs)

        if not _call(f"{name}.adapter:notice_profiler", library, start):
            give_way(name)

    for name in _WITH_PROFILERS:
        when_imported(name, partial(notice, name))
    for name in ("triton.profiler", "cupti"):  # a program imports these only to profile
        when_imported(name, lambda module: give_way(module.__name__))


def _watch_imports() -> None:
    when_imported("pycuda", lambda _: _call("pycuda.adapter:answer_autoinit"))


hooks.built_in_adapters = {module: partial(_call, path) for module, path in _ADAPTERS.items()}
hooks.watch_library_imports = _watch_imports
