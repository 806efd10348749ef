"""What a task on a private stream sees, and what it leaves. ../stress/ mixes these at random."""

import queue
import threading

import pytest
from support import arrays, wait_until

from threadctx import GpuThreadPoolExecutor, current_stream, load_once

pytestmark = pytest.mark.real_gpu


@pytest.fixture
def pool():
    import cupy
    import torch
    from support.kernels import slow_add

    def warm_up():
        """Loading a kernel or growing a memory pool waits for the GPU, which would hide faults."""
        arrays = [cupy.zeros(8, "float32") for _ in range(4)]
        slow_add(arrays[0], arrays[1], 0, 1).copy().fill(7)
        torch.zeros(8, device="cuda").fill_(7).clone()
        torch.cuda._sleep(1)
        cupy.cuda.Device().synchronize()

    with GpuThreadPoolExecutor(1, devices=[0], private_streams=True) as pool:
        warm_up()
        pool.submit(warm_up).result()
        yield pool


def test_the_stream_is_current_for_torch_and_cupy(pool):
    import cupy
    import torch

    def streams():
        return {torch.cuda.current_stream().cuda_stream, cupy.cuda.get_current_stream().ptr}

    assert pool.submit(streams).result() == {pool.submit(current_stream).result().handle} != {0}
    assert streams() == {0}


@pytest.mark.parametrize("stream", ["default", "side", "unknown to us"])
def test_a_task_sees_work_queued_before_it(pool, stream):
    import cupy
    from support.kernels import slow_add

    array = cupy.zeros(8, "float32")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(null=stream == "default", non_blocking=stream == "side") as queue:
        slow_add(array, array, 1)
        with cupy.cuda.Stream.null if stream == "unknown to us" else queue:  # as Theano's is
            seen = pool.submit(array.copy).result()
    assert seen.get()[0] == 1


@pytest.mark.parametrize("ending", ["returns", "raises", "uses the default stream"])
def test_a_tasks_work_is_finished_when_its_future_resolves(pool, ending):
    import cupy
    from support.kernels import slow_add

    array, done = cupy.zeros(8, "float32"), cupy.cuda.Event()

    def work():
        with cupy.cuda.Stream.null if "default" in ending else cupy.cuda.get_current_stream():
            slow_add(array, array, 1)
            done.record()
        assert not done.done
        if ending == "raises":
            raise KeyError

    assert type(pool.submit(work).exception()) is (KeyError if ending == "raises" else type(None))
    assert done.done


def test_waiting_releases_the_gil(pool):
    import cupy
    from support.kernels import LONG, slow_add

    array, done, queued = cupy.zeros(8, "float32"), cupy.cuda.Event(), threading.Event()
    future = pool.submit(
        lambda: (slow_add(array, array, 1, 10 * LONG), done.record(), queued.set())
    )
    queued.wait()
    for _ in range(20):  # the worker has long been waiting by the end of these
        assert not future.done()
        threading.Event().wait(0.005)
    assert not done.done


def test_a_freed_argument_is_not_reused_under_the_task(pool):
    import cupy
    from support.kernels import slow_add

    queued = threading.Event()

    def work(source):
        result = slow_add(cupy.empty(8, "float32"), source, 0)
        del source
        queued.set()
        return result

    future = pool.submit(work, cupy.full(8, 1, "float32"))
    queued.wait()
    others = [cupy.full(8, 2, "float32") for _ in range(4)]
    assert (future.result().get()[0], len(others)) == (1, 4)


def test_a_task_with_cupy_allocations_can_export_them(pool):
    import cupy
    import torch

    def work():
        array = cupy.arange(8, dtype="float32")[2:]
        return torch.from_dlpack(array).sum().item(), array

    total, array = pool.submit(work).result()
    assert total == array.sum() == 27


def test_tasks_overlap_also_when_a_task_submits_them(pool):
    from support.kernels import LONG

    def work(cycles):
        together.wait()
        arrays.plus_one("torch", source, cycles)
        return arrays.address(source)

    def quick_ends_first(pool):
        arrays.plus_one("torch", source)
        slow, quick = pool.submit(work, 10 * LONG), pool.submit(work, 1)
        return quick.result() and not slow.done()

    source, together = arrays.full("torch", 0), threading.Barrier(2, timeout=60)
    with GpuThreadPoolExecutor(2, devices=[0], private_streams=True) as inner:
        list(inner.map(work, [1, 1]))
        assert quick_ends_first(inner)
        inner_is_idle = list(inner.map(work, [1, 1]))
        assert inner_is_idle and pool.submit(quick_ends_first, inner).result()


@pytest.mark.parametrize("action", ["call", "reload"])
def test_a_copy_is_given_out_once_its_gpu_work_has_finished(pool, action):
    import cupy
    from support.kernels import slow_add

    @load_once
    def model():
        with cupy.cuda.Stream(non_blocking=True) as side:
            slow_add(array, array, 1)
            return side.record(), side

    def work():
        finished = (model.reload() if action == "reload" else None, model())[1][0].done
        return finished, cupy.cuda.get_current_stream().ptr == current_stream().handle

    array = cupy.zeros(8, "float32")
    if action == "reload":
        model.preload([0])
    assert pool.submit(work).result() == (True, True)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_short_lived_pools_do_not_pile_up_memory(library):
    import cupy
    import torch

    def work(together):
        together.wait()
        x = torch.ones(64, 64, device="cuda") if library == "torch" else cupy.ones((64, 64))
        return float((x @ x).sum())

    held = []
    for _ in range(60):
        with GpuThreadPoolExecutor(8, devices=[0], private_streams=True) as pool:
            assert set(pool.map(work, [threading.Barrier(8, timeout=60)] * 8)) == {64**3}
        held.append((torch.cuda.memory_reserved(), cupy.get_default_memory_pool().total_bytes()))
    assert all(last <= 2 * first for first, last in zip(held[0], held[-1])), held


def test_a_task_captures_a_graph_while_workers_start_and_end(pool):
    import torch

    def work():
        values, graph = torch.ones(8, device="cuda") * 3, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = values * 2
            with GpuThreadPoolExecutor(2, private_streams=True) as others:
                assert list(others.map(abs, [-1, -2])) == [1, 2]
        graph.replay()
        return result

    assert pool.submit(work).result().tolist() == [6] * 8


@pytest.mark.simulated_gpus(1)
def test_queue_is_patched_only_while_a_pool_has_private_streams():
    def methods():
        return [
            vars(kind)[name] for kind in (queue.Queue, queue.SimpleQueue) for name in ("put", "get")
        ]

    plain, go = methods(), threading.Event()
    for _ in range(2):
        with GpuThreadPoolExecutor(2, devices=[0], private_streams=True) as pool:
            with GpuThreadPoolExecutor(1, private_streams=True):
                pass
            assert not set(pool.submit(methods).result()) & set(plain)
        wait_until(lambda: methods() == plain, 10)
    pool = GpuThreadPoolExecutor(1, devices=[0], private_streams=True)
    last = pool.submit(lambda: go.wait() and methods())
    pool.shutdown(wait=False)
    go.set()
    assert not set(last.result()) & set(plain)
    wait_until(lambda: methods() == plain, 10)
