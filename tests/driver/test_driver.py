import ctypes

import pytest
from support import cuda, in_fork, on_thread

import threadctx
from threadctx import driver


@pytest.mark.any_gpu
@pytest.mark.no_cuda_init
def test_the_getters_initialise_nothing():
    assert (driver.get_device(), driver.current_context()) == (None, None)
    cuda.library()
    assert (driver.get_device(), driver.current_context()) == (None, None)


@pytest.mark.any_gpu
@pytest.mark.no_leaked_context
def test_push_and_pop():
    handle = driver.primary_context(0)
    assert driver.current_context() is None
    driver.push_context(handle)
    assert (driver.current_context(), driver.get_device(), cuda.stack()) == (handle, 0, [handle])
    driver.synchronize()
    assert driver.pop_context() == handle


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_set_device_replaces_the_top():
    driver.set_device(1)
    driver.set_device(2)
    assert cuda.stack() == [cuda.primary(2)]


@pytest.mark.any_gpu
def test_bad_input():
    for call in (driver.pop_context, driver.synchronize):
        with pytest.raises(threadctx.NoContextError, match="gpu_context"):
            call()
    for number in (-1, 99, 2**70, True, "cuda0", None, 0.0):
        with pytest.raises(threadctx.DeviceError):
            driver.set_device(number)
    for handle in (0, 1, -5, None, "cuda0", 2**70):
        with pytest.raises(threadctx.DriverError, match="not a context handle"):
            driver.push_context(handle)
    assert cuda.stack() == []


@pytest.mark.any_gpu
def test_a_destroyed_context_is_not_pushed():
    context = cuda.private()
    cuda.destroy(context)
    with pytest.raises(threadctx.DriverError):
        driver.push_context(context)
    assert cuda.stack() == []


@pytest.mark.any_gpu
def test_in_a_late_fork():
    handle = driver.primary_context(0)
    driver.push_context(handle)
    for call in (
        lambda: driver.set_device(0),
        lambda: driver.primary_context(0),
        lambda: driver.push_context(handle),
        driver.pop_context,
        driver.synchronize,
    ):
        assert isinstance(in_fork(call), threadctx.ForkError)
    assert in_fork(driver.current_context) is None


def runtime_allocation():
    address = ctypes.c_void_p()
    runtime = ctypes.CDLL("libcudart.so")
    assert runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(64)) == 0
    return cuda.context_of(address.value)


@pytest.mark.real_gpu
def test_the_cuda_runtime_allocates_where_set_device_says():
    def work():
        driver.set_device(0)
        return driver.current_context(), runtime_allocation()

    assert on_thread(work) == (cuda.primary(0),) * 2


@pytest.mark.real_gpu
def test_the_cuda_runtime_follows_and_overwrites_the_stack():
    runtime, private = ctypes.CDLL("libcudart.so"), cuda.private()
    assert runtime.cudaGetDevice(ctypes.byref(ctypes.c_int())) == 0
    assert cuda.current() is None
    cuda.push(private)
    assert (runtime_allocation(), cuda.current()) == (private, private)
    assert runtime.cudaSetDevice(0) == 0
    assert cuda.stack() == [cuda.primary(0)]
