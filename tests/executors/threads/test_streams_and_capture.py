"""Private streams beside a user's CUDA graph capture, and after a context has been reset."""

import threading
from contextlib import contextmanager
from ctypes import byref, c_int, c_void_p

import pytest
from support import cuda

from threadctx import GpuThreadPoolExecutor, capture, current_stream, driver, gpu_context

GLOBAL, RELAXED = 0, 2


@pytest.fixture
def pool():
    driver.set_device(0)
    with GpuThreadPoolExecutor(1, devices=[0], private_streams=True) as pool:
        yield pool


@contextmanager
def capturing(handle, mode=GLOBAL):
    cuda.ok("cuStreamBeginCapture_v2", c_void_p(handle), mode)
    yield
    cuda.ok("cuStreamEndCapture", c_void_p(handle), byref(c_void_p()))


@pytest.mark.any_gpu
def test_the_driver_lets_any_threads_query_spoil_a_global_capture(pool):
    with pytest.raises(AssertionError, match="cuStreamEndCapture gave 901"):
        with capturing(cuda.get("cuStreamCreate", 1)):
            pool.submit(
                lambda: cuda.call("cuStreamQuery", c_void_p(current_stream().handle))
            ).result()


@pytest.mark.any_gpu
@pytest.mark.parametrize("mode", [GLOBAL, RELAXED])
@pytest.mark.parametrize("flags", [0, 1], ids=["blocking", "non-blocking"])
def test_tasks_run_while_the_submitter_captures(pool, flags, mode):
    with capturing(cuda.get("cuStreamCreate", flags), mode):
        assert [pool.submit(abs, -n).result() for n in range(3)] == [0, 1, 2]


@pytest.mark.any_gpu
def test_a_task_that_is_capturing_its_stream_submits_another(pool):
    def work():
        with capturing(current_stream().handle):
            return other.submit(abs, -1).result()

    with GpuThreadPoolExecutor(1, private_streams=True) as other:
        assert pool.submit(work).result() == 1


@pytest.mark.any_gpu
def test_a_capture_that_a_task_leaves_open_does_not_reach_the_next(pool):
    def begin():
        cuda.ok("cuStreamBeginCapture_v2", c_void_p(current_stream().handle), RELAXED)
        return current_stream().handle

    def status():
        cuda.ok("cuStreamIsCapturing", c_void_p(current_stream().handle), byref(found := c_int()))
        return found.value

    handle = pool.submit(begin).result()
    assert pool.submit(status).result() == 0
    cuda.ok("cuStreamEndCapture", c_void_p(handle), byref(c_void_p()))


@pytest.mark.real_gpu
@pytest.mark.parametrize("non_blocking", [False, True])
def test_the_submitter_drops_a_result_and_submits_while_it_captures(pool, non_blocking):
    import cupy

    values = cupy.zeros(8) + 1
    values += 1
    results = [pool.submit(lambda: values + 1).result()]
    with cupy.cuda.Stream(non_blocking=non_blocking) as side:
        side.begin_capture(GLOBAL)
        values += 1
        results.clear()
        pool.submit(int).result()
        values += 1
        side.end_capture().launch(side)
        assert values.tolist() == [4] * 8


@pytest.mark.real_gpu
def test_a_result_is_dropped_while_its_worker_captures(pool):
    import cupy

    values = cupy.zeros(8, "float32")
    values += 1
    results = [pool.submit(lambda: values + 1).result()]
    started, dropped = threading.Event(), threading.Event()

    def work():
        stream = cupy.cuda.get_current_stream()
        stream.begin_capture(GLOBAL)
        values.__iadd__(1)
        started.set()
        dropped.wait(60)
        stream.end_capture().launch(stream)

    used, future = cupy.get_default_memory_pool().used_bytes(), pool.submit(work)
    started.wait(60)
    results.clear()
    dropped.set()
    future.result()
    assert values.tolist() == [2] * 8
    assert cupy.get_default_memory_pool().used_bytes() < used


@pytest.mark.any_gpu
@pytest.mark.parametrize("where", ["between pools", "between tasks", "in a task"])
def test_work_goes_on_after_a_reset(where):
    def reset():
        cuda.ok("cuDevicePrimaryCtxReset_v2", 0)

    def work():
        cuda.ok("cuStreamSynchronize", c_void_p(current_stream().handle))
        return cuda.try_alloc(), current_stream()

    streams = []
    for _ in range(3):
        with GpuThreadPoolExecutor(1, devices=["cuda0"], private_streams=True) as pool:
            failure, stream = pool.submit(work).result()
            assert not failure and stream not in streams
            streams.append(stream)
            if where != "between pools":
                pool.submit(reset).result() if where == "in a task" else reset()
                assert pool.submit(work).result()[1] is not stream
        reset()
        with gpu_context("cuda0"):
            assert cuda.try_alloc() == 0


def green_context():
    from cuda.bindings import driver as cu

    kind = cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    cuda.init()
    description = cu.cuDevResourceGenerateDesc([cu.cuDeviceGetDevResource(0, kind)[1]], 1)[1]
    return int(cu.cuCtxFromGreenCtx(cu.cuGreenCtxCreate(description, 0, 1)[1])[1])


@pytest.mark.real_gpu
@pytest.mark.parametrize("started", [False, True], ids=["PyTorch not started", "PyTorch started"])
@pytest.mark.parametrize("make", [green_context, cuda.private])
def test_the_stream_is_current_in_a_green_context_but_not_a_private_one(make, started):
    import cupy
    import torch

    if started:
        torch.ones(1, device="cuda").item()

    def work():
        current = {torch.cuda.current_stream().cuda_stream, cupy.cuda.get_current_stream().ptr}
        assert cuda.current() == context
        if make is green_context:
            assert torch.ones(8, device="cuda").sum().item() == cupy.ones(8).sum().item() == 8
        return current == {current_stream().handle if make is green_context else 0}

    cuda.push(context := make())
    with GpuThreadPoolExecutor(1, devices=[capture()], private_streams=True) as pool:
        assert [pool.submit(work).result() for _ in range(2)] == [True, True]
