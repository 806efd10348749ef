"""Libraries that are first imported inside a scope, by that thread or by another."""

import contextlib
import importlib
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
from support import cuda, program

from threadctx import GpuThreadPoolExecutor, gpu_context, make_initializer
from threadctx.adapters import Adapter, register


def with_pycuda():
    import pycuda.driver

    return cuda.device_of(int(memory := pycuda.driver.mem_alloc(64))), memory.free()


def with_cuda_core():
    from cuda.core import Device

    return Device().device_id, Device().context and None


def with_jax():
    import jax.numpy

    return jax.numpy.ones(1).device.id, None


each_library = pytest.mark.parametrize(
    ("name", "where"),
    [
        pytest.param("pycuda.driver", with_pycuda, marks=pytest.mark.pycuda),
        pytest.param("cuda.core", with_cuda_core, marks=pytest.mark.cuda_core),
        pytest.param("jax", with_jax, marks=pytest.mark.jax),
    ],
)
pytestmark = pytest.mark.simulated_gpus(3)


@pytest.fixture(autouse=True)
def several_cpu_devices(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=3")


@each_library
def test_every_open_scope_takes_it_up(name, where):
    assert name not in sys.modules
    with gpu_context(1):
        with gpu_context(2), gpu_context("cpu"), gpu_context(2):
            assert where()[0] == 2
        assert where()[0] == 1
    assert cuda.stack() == []
    assert type(sys.modules[name]) is ModuleType


@each_library
def test_so_do_the_scopes_of_other_threads(name, where):
    together, imported = threading.Barrier(4), threading.Event()

    def work(_):
        together.wait(60)
        imported.wait(60)
        return where()[0]

    with ThreadPoolExecutor(3, initializer=make_initializer("all")) as pool:
        results = pool.map(work, range(3))
        together.wait(60)
        module = importlib.import_module(name)
        assert pickle.loads(pickle.dumps(module)) is module
        imported.set()
        assert sorted(results) == [0, 1, 2]
    assert type(module) is ModuleType


@pytest.mark.pycuda
def test_an_adapter_may_import_another_library_as_its_scope_opens():
    class Importing(Adapter):
        def scope(self, device):
            importlib.import_module("pycuda.driver")
            return contextlib.nullcontext()

    register("pickle", Importing)
    with gpu_context(1):
        assert with_pycuda()[0] == 1
    assert (cuda.stack(), sys.modules["pycuda.driver"].Context.get_current()) == ([], None)


@pytest.mark.pycuda
def test_a_scope_under_a_strangers_context_waits_for_its_turn():
    with gpu_context(1):
        cuda.push(stranger := cuda.private(2))
        import pycuda.driver  # noqa: F401

        assert cuda.pop() == stranger
        assert with_pycuda()[0] == 1
    assert cuda.stack() == []


@pytest.mark.pycuda
@pytest.mark.parametrize("name", ["pycuda.autoinit", "pycuda.autoprimaryctx"])
def test_an_automatic_context_is_each_workers_own(name):
    together = threading.Barrier(2)

    def work(_):
        together.wait(60)
        module = importlib.import_module(name)
        assert module.device.pci_bus_id() == module.cuda.Context.get_device().pci_bus_id()
        return module.context.handle, with_pycuda()[0]

    with GpuThreadPoolExecutor(2, devices=[1, 2]) as pool:
        for _ in range(2):
            assert set(pool.map(work, range(2))) == {(cuda.primary(n), n) for n in (1, 2)}
    assert not cuda.has_primary(0)


@pytest.mark.pycuda
def test_scopes_go_on_after_the_automatic_context_is_detached():
    source = """
        import threadctx
        with threadctx.gpu_context(1):
            import pycuda.autoinit
        pycuda.autoinit.context.detach()
        with threadctx.gpu_context(1):
            pycuda.driver.mem_alloc(64).free()
    """
    assert program(source).stderr == ""
