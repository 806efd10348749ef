"""Real JAX. On the simulator, several CPU devices stand in for its GPUs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cuda, on_thread

import threadctx
from threadctx import GpuThreadPoolExecutor, capture, gpu_context
from threadctx._scope import registry

pytestmark = pytest.mark.jax


def import_jax(cpu_devices):
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={cpu_devices}"
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    return jax


def is_started():
    from jax._src import xla_bridge

    return xla_bridge.backends_are_initialized()


def where(_=None):
    """The one device that each way of making an array chooses."""
    import jax
    import jax.numpy as jnp
    import numpy as np

    arrays = [
        jax.device_put(np.ones(2)),
        jnp.ones(2),
        jnp.array([1.0, 2.0]),
        jnp.asarray(memoryview(np.ones(2))),
        jax.random.normal(jax.random.key(0), (2,)),
        jax.jit(jnp.sin)(np.ones(2)),
    ]
    (device,) = set().union(*(array.devices() for array in arrays))
    return device.id


@pytest.mark.simulated_gpus(3)
def test_the_first_array_lands_on_the_scopes_gpu(caplog):
    import_jax(3)
    caplog.set_level("INFO", "jax._src.config")
    with gpu_context(2):
        assert (capture().device, threadctx.report()["libraries"]) == (2, {"jax": "cuda2"})
        assert not is_started()
        assert [where(), gpu_context(1)(where)(), where()] == [2, 1, 2]
    assert where() == 0
    assert [r for r in caplog.records if r.name == "jax._src.config"] == []


@pytest.mark.simulated_gpus(3)
def test_threads_that_were_bound_before_jax_started():
    import_jax(3)
    together = threading.Barrier(4, timeout=60)

    def task(_):
        assert not is_started()
        together.wait()
        return threadctx.driver.get_device(), where()

    with GpuThreadPoolExecutor(4, devices=[1, 2]) as pool:
        assert sorted(pool.map(task, range(4))) == [(1, 1), (1, 1), (2, 2), (2, 2)]
    with ThreadPoolExecutor(1, initializer=threadctx.make_initializer(2)) as pool:
        assert pool.submit(where).result() == 2
    with threadctx.inherit_in_threads(), gpu_context(1):
        assert on_thread(where) == 1


@pytest.mark.simulated_gpus(4)
def test_jaxs_own_devices():
    jax = import_jax(3)
    first, second, third = jax.devices()
    assert gpu_context(third)(where)() == 2
    with jax.default_device(second), GpuThreadPoolExecutor(1) as pool:
        assert capture().device == pool.submit(where).result() == 1
        with gpu_context(2):
            assert (capture().device, where(), jax.config.jax_default_device) == (2, 2, third)
            assert jax.numpy.ones(2, device=first).devices() == {first}
            with jax.default_device(first):
                assert capture().device == where() == 0
    with gpu_context(3), pytest.raises(threadctx.DeviceError, match="JAX has not started"):
        where()


@pytest.mark.simulated_gpus(2)
def test_a_jax_with_no_gpu_keeps_working():
    jax = import_jax(1)
    assert gpu_context(1)(where)() == 0
    assert gpu_context(jax.devices()[0]).device is None
    with jax.default_device(jax.devices()[0]), gpu_context(1):
        assert (where(), capture().device) == (0, 1)


@pytest.mark.simulated_gpus(2)
@pytest.mark.parametrize("change", ["version", "setting"])
def test_a_jax_that_the_patch_does_not_fit_is_still_placed(change):
    jax = import_jax(2)
    if change == "version":
        jax.__version__ = "0.3.25"
    else:
        jax.default_device = lambda device, real=jax.default_device: real(device)
    with pytest.warns(RuntimeWarning, match="without the patch to jax"), gpu_context(1):
        assert is_started() and (where(), capture().device) == (1, 1)


@pytest.mark.real_gpu
def test_on_a_real_gpu():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    with gpu_context("cuda0") as binding:
        assert not is_started()
        assert where() == 0
    gpu, cpu = jax.devices("gpu")[0], jax.devices("cpu")[0]
    assert (gpu_context(gpu).device, gpu_context(cpu).device) == (0, None)
    with jax.default_device(cpu), binding, GpuThreadPoolExecutor(1) as pool:
        for array in (jax.numpy.ones(2), pool.submit(jax.numpy.ones, 2).result()):
            assert array.devices() == {gpu}
            assert cuda.device_of(array.unsafe_buffer_pointer()) == 0
    assert on_thread(jax.default_device(gpu)(lambda: capture().device)) == 0


@pytest.mark.simulated_gpus(2)
@pytest.mark.parametrize("gpu", ["cpu", 1])
def test_a_choice_of_the_cpu_is_carried(gpu):
    jax = import_jax(1)
    cpu = jax.devices("cpu")[0]

    def chosen():
        return registry.built_in("jax").current_device(), threadctx.driver.get_device()

    loaded = threadctx.load_once(lambda: on_thread(chosen))
    number = gpu_context(gpu).device
    with threadctx.inherit(), gpu_context(gpu), ThreadPoolExecutor(1) as pool:
        with jax.default_device(cpu):
            with GpuThreadPoolExecutor(1) as ours:
                found = [each.submit(chosen).result() for each in (pool, ours)]
            assert [*found, loaded()] == [(cpu, number)] * 3
            captured = capture()
            assert on_thread(gpu_context(0)(chosen)) == (0, 0)
        assert [pool.submit(chosen).result(), loaded()] == [(number, number)] * 2
    assert (captured(chosen)(), chosen()) == ((cpu, number), (None, None))
    with threadctx.inherit():
        loaded.reload()
    with captured:
        assert loaded()[0] == cpu
