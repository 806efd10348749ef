import asyncio
import gc
import sys
import threading
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.thread import BrokenThreadPool

import pytest
from support import cuda

import threadctx
from threadctx import GpuThreadPoolExecutor, current_stream, driver, gpu_context


def on_each_worker(pool, workers, function):
    together = threading.Barrier(workers, timeout=30)
    return list(pool.map(lambda _: (together.wait(), function())[1], range(workers)))


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_workers_spread_evenly():
    with GpuThreadPoolExecutor(6, devices=["cuda1", "cuda2"]) as pool:
        assert not threadctx.cuda_initialized()
        assert Counter(on_each_worker(pool, 6, driver.get_device)) == {1: 3, 2: 3}


@pytest.mark.simulated_gpus(3)
def test_all_devices():
    with GpuThreadPoolExecutor(3, devices=" ALL ") as pool:
        assert sorted(on_each_worker(pool, 3, driver.get_device)) == [0, 1, 2]


@pytest.mark.simulated_gpus(2)
@pytest.mark.parametrize("devices", [None, [0], [0, 1]])
@pytest.mark.parametrize("kind", [KeyError, SystemExit])
def test_a_handled_error_frees_the_tasks_objects_with_no_collection(devices, kind):
    held = weakref.WeakSet()

    def work():
        held.add(array := threading.Event())
        raise kind(id(array))

    gc.disable()
    with GpuThreadPoolExecutor(2, devices=devices) as pool:
        assert [type(pool.submit(work).exception()) for _ in range(4)] == [kind] * 4
    assert list(held) == []


@pytest.mark.any_gpu
@pytest.mark.parametrize("private_streams", [False, True])
def test_each_task_gets_its_submitters_context(private_streams):
    contexts = [None, cuda.primary(0), cuda.private(), None, cuda.primary(0)]
    with threadctx.inherit_in_threads():
        with GpuThreadPoolExecutor(1, private_streams=private_streams) as pool:
            for context in contexts[::-1]:
                if context:
                    cuda.push(context)
                assert pool.submit(cuda.stack).result() == ([context] if context else [])
                if context:
                    cuda.pop()


@pytest.mark.simulated_gpus(3)
@pytest.mark.filterwarnings("ignore::threadctx.StackRepairedWarning")
@pytest.mark.parametrize("devices", [None, [1]])
def test_a_task_does_not_affect_the_next(devices):
    with GpuThreadPoolExecutor(1, devices=devices) as pool:
        for misdeed in (
            lambda: driver.set_device(2),
            lambda: cuda.push(cuda.primary(1)),
            lambda: cuda.current() and cuda.pop(),
            lambda: gpu_context(2).__enter__(),
            lambda: threadctx.bind_thread(2),
        ):
            pool.submit(misdeed).result()
            assert pool.submit(cuda.stack).result() == ([cuda.primary(1)] if devices else [])


@pytest.mark.simulated_gpus(2)
def test_the_initializer_runs_bound():
    seen = []
    with GpuThreadPoolExecutor(
        1, "gpu", lambda n: seen.append((n, driver.get_device())), (7,), devices=1
    ) as pool:
        assert pool.submit(threading.current_thread).result().name == "gpu_0"
    with gpu_context(0):
        pool = GpuThreadPoolExecutor(initializer=lambda: seen.append(driver.get_device()))
    with pool:
        assert pool.submit(driver.get_device).result() is None
    assert seen == [(7, 1), 0]


@pytest.mark.simulated_gpus(1)
def test_an_unknown_device_fails_its_tasks():
    with GpuThreadPoolExecutor(1, devices=[3], private_streams=True) as pool:
        driver.set_device(0)
        with pytest.raises(threadctx.DeviceError, match="cuda0"):
            pool.submit(print).result()


@pytest.mark.simulated_gpus(2)
def test_as_asyncios_default_executor():
    async def main():
        asyncio.get_running_loop().set_default_executor(GpuThreadPoolExecutor(2))
        return await asyncio.gather(*(gpu_context(n)(ask)() for n in (1, 0, 1)))

    async def ask():
        return await asyncio.to_thread(driver.get_device)

    assert asyncio.run(main()) == [1, 0, 1]


@pytest.mark.simulated_gpus(3)
@pytest.mark.parametrize("private_streams", [False, True])
@pytest.mark.parametrize("caller", [1, "cpu"])
def test_map_keeps_its_callers_context_wherever_it_is_read(caller, private_streams):
    lazy = {"buffersize": 2} if sys.version_info >= (3, 14) else {}
    with GpuThreadPoolExecutor(2, private_streams=private_streams) as pool:
        with gpu_context(caller) as binding:
            results = pool.map(lambda _: driver.get_device(), range(9), **lazy)
        with gpu_context(2):
            assert list(results) == [binding.device] * 9


@pytest.mark.parametrize("executor", [ThreadPoolExecutor, GpuThreadPoolExecutor])
class TestLikeTheStandardPool:
    def test_arguments_and_errors(self, executor):
        with executor(2) as pool:
            assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
            assert list(pool.map(pow, [2, 3], [3, 2])) == [8, 9]
            assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(print)
        with pytest.raises(ValueError, match="max_workers"):
            executor(0)
        with pytest.raises(TypeError, match="callable"):
            executor(initializer=3)

    def test_cancelling(self, executor):
        started, finish = threading.Event(), threading.Event()
        pool = executor(1)
        running = pool.submit(lambda: (started.set(), finish.wait(30))[1])
        first, second = pool.submit(print), pool.submit(print)
        assert started.wait(30)
        assert (running.cancel(), first.cancel()) == (False, True)
        pool.shutdown(wait=False, cancel_futures=True)
        finish.set()
        assert (running.result(), second.cancelled()) == (True, True)

    def test_a_failing_initializer(self, executor):
        with executor(1, initializer=divmod, initargs=(1, 0)) as pool:
            with pytest.raises(BrokenThreadPool):
                pool.submit(print).result()

    def test_workers_end_when_the_pool_is_dropped(self, executor):
        worker = executor(1).submit(threading.current_thread).result()
        gc.collect()
        worker.join(30)
        assert not worker.is_alive()


@pytest.mark.simulated_gpus(2)
def test_each_worker_has_its_own_stream_which_later_pools_reuse():
    def describe():
        stream = current_stream()
        assert stream.__cuda_stream__() == (0, stream.handle)
        assert stream.device == driver.get_device()
        return stream.handle

    rounds = []
    for _ in range(2):
        with GpuThreadPoolExecutor(4, devices="all", private_streams=True) as pool:
            rounds += [set(on_each_worker(pool, 4, describe)) for _ in range(2)]
    assert len(rounds[0]) == 4
    assert all(streams == rounds[0] for streams in rounds)
    with GpuThreadPoolExecutor(1, devices=0) as pool:
        assert current_stream() is pool.submit(current_stream).result() is None


@pytest.mark.simulated_gpus(8)
def test_by_default_each_device_has_a_worker():
    with GpuThreadPoolExecutor(devices=[*range(8)] * 5) as pool:  # more than the standard 32
        assert Counter(on_each_worker(pool, 40, driver.get_device)) == dict.fromkeys(range(8), 5)
