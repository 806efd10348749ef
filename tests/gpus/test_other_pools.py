"""The recipes for other people's worker processes, each with the real thing."""

import multiprocessing
import os
import signal
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest
from support import cuda, in_fork, on_thread, wait_until
from support.claimants import claims, evenly
from support.servers import free_port, get, running
from support.tasks import meet

import threadctx
from threadctx import ForkError, claim_gpu, devices, driver, make_initializer


def split(places):
    assert len(dict(places)) == len(places)
    return Counter(gpu for _, gpu in places)


@pytest.mark.simulated_gpus(2)
@pytest.mark.no_cuda_init
def test_the_standard_pools(tmp_path):
    for number, (method, initializer) in enumerate(
        [("fork", claim_gpu), ("fork", make_initializer("all")), ("spawn", make_initializer("all"))]
    ):
        with multiprocessing.get_context(method).Pool(4, initializer) as pool:
            places = pool.map_async(partial(meet, tmp_path / f"{number}"), [4] * 4, 1).get(120)
            assert (split(places), claims()) == (evenly(2), dict(places))
        pool.join()
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2, spawn, claim_gpu) as pool:
        assert split(list(pool.map(partial(meet, tmp_path / "last"), [2] * 2))) == evenly(1)
    assert claims() == {}


@pytest.mark.simulated_gpus(2)
def test_a_failed_initializer_fails_the_tasks_of_a_multiprocessing_pool():
    fork = multiprocessing.get_context("fork")
    with fork.Pool(1, partial(claim_gpu, 0)) as holder:
        holder.apply(int)
        with fork.Pool(1, partial(claim_gpu, 0, per_gpu=1, timeout=0)) as pool:
            with pytest.raises(TimeoutError, match="is held by"):
                pool.apply_async(cuda.uuid).get(60)
            holder.terminate()
            holder.join()
            assert pool.apply_async(cuda.uuid).get(60) == devices()[0].uuid
            pool.close()
            pool.join()
    cuda.init()
    for initializer in (claim_gpu, make_initializer("all"), make_initializer(0)):
        with fork.Pool(2, initializer, maxtasksperchild=1) as pool, pytest.raises(ForkError):
            pool.map_async(abs, range(4)).get(60)


@pytest.mark.simulated_gpus(2)
def test_an_initializer_given_a_number_or_used_on_another_processs_threads(tmp_path):
    initializer = make_initializer([1, 0])

    def threads_of_a_child():
        with ThreadPoolExecutor(4, initializer=initializer) as pool:
            places = list(pool.map(partial(meet, tmp_path / "meeting"), [4] * 4))
        wait_until(lambda: not claims())
        return split(places)

    def gpu_of_worker(start, number):
        start(number)
        return driver.get_device()

    assert in_fork(threads_of_a_child) == evenly(2)
    assert [in_fork(partial(gpu_of_worker, initializer, n)) for n in range(3)] == [1, 0, 1]
    assert on_thread(gpu_of_worker, make_initializer(1), 4) == 1


class Places:
    """A dataset whose items are made on the GPU."""

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return cuda.uuid()


@pytest.mark.real_gpu
def test_a_dataloaders_worker_init_fn():
    from torch.utils.data import DataLoader

    loader = DataLoader(
        Places(),
        batch_size=None,
        num_workers=2,
        worker_init_fn=make_initializer("all"),
        multiprocessing_context="fork",
    )
    assert list(loader) == [devices()[worker % len(devices())].uuid for worker in range(2)]


@pytest.mark.uvicorn
@pytest.mark.simulated_gpus(2)
def test_uvicorns_workers(tmp_path):
    port = free_port()
    options = ["--host=127.0.0.1", f"--port={port}", "--workers=4"]
    command = [sys.executable, "-m", "uvicorn", *options, "uvicorn_app:app"]
    with running(*command, folder=tmp_path, port=port):
        workers = wait_until(lambda: len(found := claims()) == 4 and found)
        assert Counter(workers.values()) == evenly(2)
        victim = get(port)["pid"]
        os.kill(victim, signal.SIGKILL)
        workers = wait_until(lambda: len(now := claims()) == 4 and victim not in now and now)
        assert Counter(workers.values()) == evenly(2)
        for answer in (get(port) for _ in range(20)):
            assert workers[answer["pid"]] == answer["gpu"]


@pytest.mark.joblib
@pytest.mark.simulated_gpus(2)
def test_joblib(tmp_path):
    from joblib import Parallel, delayed

    def job():
        claim_gpu()
        return meet(tmp_path / "meeting", 4)

    assert split(Parallel(4)(delayed(job)() for _ in range(4))) == evenly(2)
    assert not threadctx.cuda_initialized()


@pytest.mark.distributed
@pytest.mark.simulated_gpus(2)
def test_dask(tmp_path):
    from distributed import Client, WorkerPlugin

    class OwnGpu(WorkerPlugin):
        def setup(self, worker):
            claim_gpu()

    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with Client(n_workers=2, threads_per_worker=2, **local) as client:
        client.register_plugin(OwnGpu())
        for name in ("first", "after a restart"):
            tasks = client.map(partial(meet, tmp_path / name), [4] * 4, pure=False)
            assert split(client.gather(tasks)) == evenly(2)
            assert Counter(claims().values()) == evenly(1)
            del tasks
            if name == "first":
                client.restart_workers(list(client.nthreads())[:1])
