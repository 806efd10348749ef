import json
import multiprocessing
import os
import pickle
from collections import Counter
from concurrent.futures import CancelledError, wait
from concurrent.futures.process import BrokenProcessPool

import pytest
from support import cuda, python, wait_until, write
from support.tasks import gpu_inside, gpu_once_released

import threadctx
from threadctx import GpuProcessPoolExecutor, capture, devices, driver, gpu_context

SCRIPT = """
    import ctypes, json, multiprocessing, os
    from support import cuda
    from threadctx import GpuProcessPoolExecutor

    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CHOSEN"]  # each worker does this again
    cuda.init()
    COUNT_AT_IMPORT = cuda.get("cuDeviceGetCount", kind=ctypes.c_int)

    def remember(barrier):
        global together, initializer_gpu
        together, initializer_gpu = barrier, cuda.uuid()

    def where(_):
        together.wait(60)
        assert initializer_gpu == cuda.uuid()
        assert os.environ["CUDA_VISIBLE_DEVICES"] == cuda.uuid()
        return COUNT_AT_IMPORT, cuda.uuid()

    if __name__ == "__main__":
        before = dict(os.environ)
        barrier = multiprocessing.get_context("spawn").Barrier(4)
        with GpuProcessPoolExecutor(4, initializer=remember, initargs=(barrier,)) as pool:
            print(json.dumps(list(pool.map(where, range(4)))))
        assert os.environ == before
"""


@pytest.mark.simulated_gpus(4)
@pytest.mark.parametrize("by", ["index", "uuid"])
def test_four_workers_split_two_and_two(tmp_path, by):
    chosen = [devices()[3], devices()[1]]
    os.environ["CHOSEN"] = ",".join(str(getattr(gpu, by)) for gpu in chosen)
    answers = json.loads(python(write(tmp_path / "main.py", SCRIPT)).stdout)
    assert Counter(answer[1] for answer in answers) == {gpu.uuid: 2 for gpu in chosen}
    assert {answer[0] for answer in answers} == {1}


@pytest.mark.any_gpu
def test_from_a_parent_that_uses_the_gpu():
    with gpu_context(0), GpuProcessPoolExecutor(devices=["cuda0"]) as pool:
        assert pool.submit(cuda.uuid).result() == cuda.uuid()
        assert pool.submit(dict, fn=1).result() == {"fn": 1}
        assert isinstance(pool.submit(driver.set_device, 1).exception(), threadctx.DeviceError)


@pytest.mark.simulated_gpus(2)
@pytest.mark.no_cuda_init
def test_a_worker_that_dies_fails_its_futures():
    with GpuProcessPoolExecutor() as pool, pytest.raises(BrokenProcessPool):
        pool.submit(os._exit, 1).result(60)


@pytest.mark.simulated_gpus(2)
def test_replacements_take_the_freed_gpu(tmp_path):
    with GpuProcessPoolExecutor(2, devices=[1, 0], max_tasks_per_child=1) as pool:
        busy = pool.submit(gpu_once_released, tmp_path / "started", tmp_path / "released")
        wait_until((tmp_path / "started").exists)
        # Dealing in turn, or always the first, would put one of these beside the busy worker.
        others = {pool.submit(cuda.uuid).result() for _ in range(3)}
        (tmp_path / "released").touch()
        assert [busy.result(), *others] == [devices()[1].uuid, devices()[0].uuid]


@pytest.mark.simulated_gpus(3)
def test_a_capture_keeps_its_gpu_or_is_refused():
    captured, initializer = gpu_context(1)(lambda: (capture(), threadctx.make_initializer()))()
    with GpuProcessPoolExecutor(devices=[0, 1]) as pool:
        futures = pool.broadcast(gpu_inside, captured)
        refused, kept = sorted(futures, key=lambda future: not future.exception())
        assert isinstance(refused.exception(), threadctx.DeviceError)
        assert kept.result() == devices()[1].uuid
    assert devices()[1].uuid.encode() in pickle.dumps(initializer)


@pytest.mark.simulated_gpus(3)
def test_broadcast_runs_once_in_each_worker(tmp_path):
    with GpuProcessPoolExecutor() as pool:
        for _ in range(5):
            pool.submit(int).result()
        busy = pool.submit(gpu_once_released, tmp_path / "started", tmp_path / "released")
        rounds = [pool.broadcast(function) for function in (cuda.uuid, os.getpid, os.getpid)]
        assert not any(future.cancel() for futures in rounds for future in futures)
        (tmp_path / "released").touch()
        gpus, first, second = ({future.result(120) for future in futures} for futures in rounds)
        assert (gpus, len(first), second) == ({gpu.uuid for gpu in devices()}, 3, first)
        assert busy.result() in gpus
        assert [type(each.exception()) for each in pool.broadcast(int, "x")] == [ValueError] * 3
        with pytest.raises((AttributeError, pickle.PicklingError)):
            pool.broadcast(lambda: 0)
        assert [each.result() for each in pool.broadcast(dict, fn=1)] == [{"fn": 1}] * 3
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.broadcast(int)


def test_broadcast_ends_with_its_pool(tmp_path):
    with GpuProcessPoolExecutor(2, devices="cpu", max_tasks_per_child=1) as pool:
        assert len({future.result(120) for future in pool.broadcast(os.getpid)}) == 2
        for future in pool.broadcast(os._exit, 1):
            assert isinstance(future.exception(120), BrokenProcessPool)
    pool = GpuProcessPoolExecutor(2, devices="cpu")
    futures = [future for _ in range(8) for future in pool.broadcast(int)]
    pool.shutdown(cancel_futures=True)
    assert not wait(futures, 120).not_done
    assert isinstance(futures[-1].exception(), CancelledError)


def test_a_daemonic_worker_gets_the_remedy():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        with pytest.raises(threadctx.ThreadCtxError, match=r"daemonic.*GpuThreadPoolExecutor"):
            pool.apply(GpuProcessPoolExecutor)


def test_cpu_workers_need_no_driver():
    with GpuProcessPoolExecutor(devices="cpu") as pool:
        assert pool.submit(driver.get_device).result() is None


@pytest.mark.simulated_gpus(1)
def test_bad_arguments():
    with pytest.raises(threadctx.DeviceError, match="no GPU number 2"):
        GpuProcessPoolExecutor(devices=[0, 2])
    with pytest.raises(ValueError, match="spawn"):
        GpuProcessPoolExecutor(mp_context=multiprocessing.get_context("fork"))
    with pytest.raises(TypeError, match="callable"):
        GpuProcessPoolExecutor(initializer=1)


def test_each_broadcast_lists_the_workers_in_the_same_order():
    with GpuProcessPoolExecutor(3, devices="cpu") as pool:
        orders = {tuple(each.result(120) for each in pool.broadcast(os.getpid)) for _ in range(30)}
    assert len(orders) == 1
