"""The tests that every adapter should pass."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import threadctx
from threadctx import gpu_context
from threadctx._driver import cuda_api

_Where = Callable[[], Any]


class AdapterSuite:
    """Tests for pytest, which check that scopes place a library. Each has a process of its own.

        @pytest.mark.simulated_gpus(3)
        class TestFastLib(AdapterSuite):
            module = "fastlib"

            def device_used(self, library):
                return library.zeros(1).device

    The scopes are on `gpus`. `default_device` is where the library works outside any scope, or None
    if it cannot. Set `starts_every_gpu` if the library makes a context on each as it starts.
    """

    module: str
    gpus = (1, 2)
    default_device: int | None = 0
    starts_every_gpu = False

    def import_library(self) -> Any:
        """Override this if the library needs setting up."""
        return importlib.import_module(self.module)

    def device_used(self, library: Any) -> Any:
        """Makes something with the library, naming no device, and returns its GPU's number."""
        raise NotImplementedError("An AdapterSuite needs a `device_used` method.")

    def choosing(self, library: Any, gpu: int) -> AbstractContextManager[object] | None:
        """Override this if the library has a `with` block of its own that chooses a GPU."""
        return None

    def test_scopes_place_the_work(self) -> None:
        import asyncio  # here, since every pytest and command imports this module

        library = self.import_library()
        where = partial(self.device_used, library)
        self._check_placing_and_nesting(where)
        self._check_threads(where)
        asyncio.run(self._check_tasks(where))
        if type(self).choosing is not AdapterSuite.choosing:
            asyncio.run(self._check_own_choices(where, partial(self.choosing, library)))
        self._check_for_stray_contexts()
        self._check_restoring(where)

    def test_a_late_import_joins_open_scopes(self) -> None:
        assert self.module not in sys.modules, "Import the library only in import_library()."
        first, second = self.gpus
        with threadctx.GpuThreadPoolExecutor(1, devices=[first]) as pool:
            is_waiting, is_imported = threading.Event(), threading.Event()

            def wait_and_use() -> Any:
                is_waiting.set()
                is_imported.wait()
                return self.device_used(self.import_library())

            other = pool.submit(wait_and_use)
            try:
                is_waiting.wait(60)
                with gpu_context(first):
                    with gpu_context(second):
                        where = partial(self.device_used, self.import_library())
                        _expect(second, where(), "in the scope that imported it")
                    _expect(first, where(), "in a scope around the one that imported it")
            finally:
                is_imported.set()
            _expect(first, other.result(), "in another thread's scope, opened before the import")
        self._check_for_stray_contexts()
        self._check_restoring(where)

    def _check_placing_and_nesting(self, where: _Where) -> None:
        first, second = self.gpus
        with gpu_context(first):
            _expect(first, where(), "in a scope")
            with suppress(ZeroDivisionError), gpu_context(second):
                _expect(second, where(), "in a nested scope")
                raise ZeroDivisionError
            _expect(first, where(), "after a nested scope")

    def _check_threads(self, where: _Where) -> None:
        from concurrent.futures import ThreadPoolExecutor

        together = threading.Barrier(2, timeout=120)

        def beside_another() -> Any:
            together.wait()
            try:
                return where()
            finally:
                together.wait()

        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(gpu_context(gpu)(beside_another)) for gpu in self.gpus]
            for gpu, future in zip(self.gpus, futures):
                _expect(gpu, future.result(), "while another thread was in a scope too")
            with threadctx.inherit():
                for gpu in self.gpus:
                    with gpu_context(gpu):
                        _expect(gpu, pool.submit(where).result(), "in work that inherited a scope")

    async def _check_tasks(self, where: _Where) -> None:
        import asyncio

        async def work(gpu: int) -> None:
            with gpu_context(gpu):
                for _ in range(2):
                    await asyncio.sleep(0)
                    _expect(gpu, where(), "in a task that had paused")

        await asyncio.gather(*map(work, self.gpus))

    async def _check_own_choices(self, where: _Where, choosing: Callable[[int], Any]) -> None:
        import asyncio

        def places(chosen: int) -> Iterator[Any]:
            with choosing(chosen):
                yield
                yield where()

        async def work(gpu: int, chosen: int) -> None:
            with gpu_context(gpu):
                with choosing(chosen):
                    await asyncio.sleep(0)
                    _expect(chosen, where(), "in its own block, after an await")
                await asyncio.sleep(0)
                _expect(gpu, where(), "after its own block")
                *_, found = gpu_context(gpu)(places)(chosen)
                _expect(chosen, found, "in its own block, after a yield")

        await asyncio.gather(work(*self.gpus), work(*reversed(self.gpus)))

    def _check_for_stray_contexts(self) -> None:
        others = {gpu.index for gpu in threadctx.devices()} - set(self.gpus)
        strays = [] if self.starts_every_gpu else [*filter(cuda_api.primary_is_active, others)]
        assert not strays, f"GPUs {strays} have contexts, though no scope was on them."

    def _check_restoring(self, where: _Where) -> None:
        assert cuda_api.current_context() is None, "A context is current after the last scope."
        if self.default_device is not None:
            _expect(self.default_device, where(), "after the last scope")


def _expect(wanted: int, found: Any, when: str) -> None:
    assert found == wanted, f"The library used {found!r}, and not GPU {wanted}, {when}."
