"""Each natural way to write an initializer binds the worker, or says what to write."""

import io
import logging
import multiprocessing
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing.pool import ThreadPool
from threading import Barrier

import pytest

from threadctx import (
    Binding,
    DeviceError,
    GpuProcessPoolExecutor,
    GpuThreadPoolExecutor,
    gpu_context,
    make_initializer,
)
from threadctx.driver import get_device

pytestmark = pytest.mark.simulated_gpus(3)

WAYS = [
    {"initializer": gpu_context, "initargs": ("cuda1",)},
    {"initializer": make_initializer, "initargs": ("cuda1",)},
    {"initializer": partial(gpu_context, 1)},
    {"initializer": gpu_context("cuda1")},
]


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_workers_are_bound():
    fork = multiprocessing.get_context("fork")
    for way in WAYS:
        with fork.Pool(1, **way) as pool:
            assert pool.apply(get_device) == 1
        with ProcessPoolExecutor(1, fork, **way) as pool:
            assert pool.submit(get_device).result() == 1
    for way in WAYS:
        with ThreadPool(1, **way) as pool:
            assert pool.apply(get_device) == 1
        with ThreadPoolExecutor(1, **way) as pool:
            assert pool.submit(get_device).result() == 1
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), **WAYS[3]) as pool:
        assert pool.submit(get_device).result() == 1
    assert get_device() is None


def test_a_list_of_gpus_is_shared_out():
    together = Barrier(3, timeout=60)
    with ThreadPoolExecutor(3, initializer=make_initializer, initargs=("all",)) as pool:
        assert set(pool.map(lambda _: (together.wait(), get_device())[1], range(3))) == {0, 1, 2}


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_task_that_makes_a_binding_binds_nothing():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert isinstance(pool.submit(gpu_context, 1).result(), Binding)
        assert pool.submit(get_device).result() is None


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")  # SystemExit
def test_mistakes_say_what_to_write():
    logging.getLogger("concurrent.futures").addHandler(logging.StreamHandler(log := io.StringIO()))
    with ThreadPoolExecutor(1, initializer=make_initializer) as pool, pytest.raises(BrokenExecutor):
        pool.submit(int).result()
    assert "initializer=make_initializer()" in log.getvalue()
    with ThreadPool(1, gpu_context, ("cuda7",)) as pool, pytest.raises(DeviceError):
        pool.apply(int)
    pool.join()
    for kind in (GpuThreadPoolExecutor, GpuProcessPoolExecutor):
        for way in WAYS:
            with pytest.raises(TypeError, match="devices="):
                kind(1, **way)
    with pytest.raises(TypeError, match=r"initializer=make_initializer\(binding\)"):
        gpu_context(1)()


@pytest.mark.joblib
def test_lokys_workers_are_bound():
    from joblib.externals.loky import ProcessPoolExecutor

    with ProcessPoolExecutor(1, **WAYS[0]) as pool:
        assert pool.submit(get_device).result() == 1
