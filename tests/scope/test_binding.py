import ctypes
import multiprocessing
import threading
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from support import cuda, on_thread

import threadctx
from threadctx import bind_thread, capture, driver, gpu_context, make_initializer, unbind_thread


def devices_of_workers(count, initializer):
    together = threading.Barrier(count, timeout=30)

    def where(_):
        together.wait()
        return driver.get_device()

    with ThreadPoolExecutor(count, initializer=initializer) as pool:
        return Counter(pool.map(where, range(count)))


@pytest.mark.any_gpu
@pytest.mark.no_cuda_init
def test_nothing_to_capture():
    for call in (capture, make_initializer):
        with pytest.raises(threadctx.NoContextError):
            call()


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_capture_takes_what_is_current_now():
    with gpu_context(1):
        first = capture()
        driver.set_device(2)
        second = capture()
    assert [on_thread(binding(driver.get_device)) for binding in (first, second)] == [1, 2]


@pytest.mark.any_gpu
def test_a_captured_primary_context_outlives_its_owner():
    cuda.push(cuda.primary(0))
    address, binding = cuda.alloc(), capture()
    cuda.pop()
    cuda.ok("cuDevicePrimaryCtxRelease_v2", 0)
    assert cuda.context_of(address) == binding.handle


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_initializers():
    assert devices_of_workers(3, make_initializer("cuda2")) == {2: 3}
    assert devices_of_workers(4, make_initializer(["cuda1", 2])) == {1: 2, 2: 2}
    assert devices_of_workers(2, make_initializer("cuda1, cuda2")) == {1: 1, 2: 1}
    with gpu_context(1):
        captured = make_initializer()
    assert devices_of_workers(2, captured) == {1: 2}
    with pytest.raises(threadctx.DeviceError, match="empty"):
        make_initializer([])


@pytest.mark.simulated_gpus(2)
def test_binding_again_replaces_the_binding():
    for turn in range(10):
        bind_thread(turn % 2)
    with pytest.raises(threadctx.DeviceError):
        bind_thread(5)
    bind_thread("cpu")
    with gpu_context(0):
        pass
    assert cuda.stack() == [cuda.primary(1)]


@pytest.mark.simulated_gpus(2)
def test_binding_inside_a_scope_ends_with_it():
    with pytest.warns(threadctx.StackRepairedWarning, match="bind_thread"), gpu_context(0):
        bind_thread(1)
        assert driver.get_device() == 1
    assert cuda.stack() == []


@pytest.mark.simulated_gpus(2)
def test_an_initializer_in_other_processes():
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, make_initializer("cuda1")) as pool:
        assert pool.submit(driver.get_device).result() == 1


@pytest.mark.simulated_gpus(3)
def test_unbinding():
    unbind_thread()
    assert not threadctx.cuda_initialized()
    cuda.push(cuda.primary(0))
    bind_thread(1)
    with threadctx.inherit_in_threads():
        assert on_thread(lambda: unbind_thread() or cuda.stack()) == []
    for _ in range(2):
        unbind_thread()
        assert cuda.stack() == [cuda.primary(0)]
    bind_thread(1)
    with gpu_context(2):
        bind_thread(0)
        for _ in range(2):
            unbind_thread()
            assert driver.get_device() == 2
    assert cuda.stack() == [cuda.primary(0)]


@pytest.mark.simulated_gpus(2)
def test_on_a_native_thread_a_binding_lasts_until_python_is_left():
    libc, seen, key, thread = ctypes.CDLL(None), [], ctypes.c_uint(), ctypes.c_ulong()
    callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

    @callback
    def first(_):
        bind_thread(1)
        seen.append((threading.get_native_id(), driver.get_device()))
        libc.pthread_setspecific(key, ctypes.c_void_p(1))  # so that it calls `second` as it ends

    second = callback(lambda _: seen.append((threading.get_native_id(), driver.get_device())))
    assert libc.pthread_key_create(ctypes.byref(key), second) == 0
    assert libc.pthread_create(ctypes.byref(thread), None, first, None) == 0
    assert libc.pthread_join(thread, None) == 0
    assert seen == [(seen[0][0], 1), (seen[0][0], None)]


@pytest.mark.simulated_gpus(2)
def test_binding_for_each_request_does_not_grow_the_stack():
    for _ in range(100):
        bind_thread(0)
        driver.set_device(1)
    assert cuda.stack() == [cuda.primary(1)]
