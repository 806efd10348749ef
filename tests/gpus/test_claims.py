import os
import random
import sys
import threading
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pytest
from support import cuda, in_fork, on_thread, wait_until
from support.claimants import Claimants, claims, evenly

import threadctx
from threadctx import DeviceError, ForkError, claim_gpu, devices, driver, gpu_context
from threadctx.testing import inject_error


@pytest.mark.any_gpu
def test_a_clean_process_is_narrowed_and_bound():
    gpu = devices()[-1]
    binding = claim_gpu([gpu])
    assert [each.uuid for each in devices()] == [os.environ["CUDA_VISIBLE_DEVICES"]] == [gpu.uuid]
    assert (binding.device, cuda.uuid(), on_thread(cuda.uuid)) == (0, gpu.uuid, gpu.uuid)
    assert "device=cuda0" in os.environ["THEANO_FLAGS"]
    assert claim_gpu(per_gpu=1, timeout=0) is on_thread(claim_gpu) is binding
    assert claims() == {os.getpid(): gpu.uuid}
    assert isinstance(in_fork(claim_gpu), ForkError)


@pytest.mark.simulated_gpus(3)
def test_what_claiming_does_to_its_process():
    uuids = [gpu.uuid for gpu in devices()]

    def after_cuda_has_started():
        cuda.init()
        early, go = [], threading.Event()
        older = threading.Thread(target=lambda: (go.wait(), claim_gpu(), early.append(cuda.uuid())))
        older.start()
        binding = claim_gpu("gpu2, gpu1")
        go.set()
        older.join()
        assert (binding.device, on_thread(driver.get_device), early) == (2, 2, [uuids[2]])
        assert (len(devices()), cuda.has_primary(0), cuda.has_primary(1)) == (3, False, False)
        with gpu_context(1):
            assert (claim_gpu(), driver.get_device()) == (binding, 1)

    def with_a_remembered_count():
        forgotten = []
        count = SimpleNamespace(cache_clear=lambda: forgotten.append(len(devices())))
        sys.modules["torch.cuda"] = SimpleNamespace(device_count=count)
        claim_gpu(1)
        assert (forgotten, cuda.uuid()) == ([1], uuids[1])

    def from_many_threads():
        results = []
        threads = [threading.Thread(target=lambda: results.append(claim_gpu())) for _ in range(8)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        assert (len(results), len(set(results)), len(threadctx.report()["claims"])) == (8, 1, 1)

    def when_the_context_fails():
        with inject_error("cuDevicePrimaryCtxRetain", 2), pytest.raises(threadctx.DriverError):
            claim_gpu(2)
        claim_gpu(2)
        assert (cuda.uuid(), claims()) == (uuids[2], {os.getpid(): uuids[2]})

    def with_no_gpu():
        assert (claim_gpu("cpu").device, devices()) == (None, [])

    for case in (
        after_cuda_has_started,
        with_a_remembered_count,
        from_many_threads,
        when_the_context_fails,
        with_no_gpu,
    ):
        assert in_fork(case) is None
    with pytest.raises(DeviceError, match="no GPU number 3"):
        claim_gpu([0, 3])
    assert (claims(), threadctx.cuda_initialized()) == ({}, False)


@pytest.mark.parametrize(
    "options",
    [
        *({"per_gpu": bad} for bad in (0, -1, 1.5, "2", True)),
        *({"timeout": bad} for bad in (-1, float("nan"), "soon")),
        *({"min_free_memory": bad} for bad in (-1, "", "8 gigs", "GiB", True, float("inf"))),
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match="Give"):
        claim_gpu(**options)


@pytest.mark.any_gpu
def test_waiting_names_the_holder_and_makes_no_context(caplog):
    gpu = devices()[0]
    with Claimants() as others:
        holder = others.start(devices=0)
        others.wait_for(1)
        started = time.monotonic()
        with pytest.raises(TimeoutError, match=f"{gpu.uuid}. is held by process {holder} .*python"):
            claim_gpu(0, per_gpu=1, timeout=0.2)
        assert time.monotonic() - started >= 0.2
        assert not threadctx.cuda_initialized()

        def end_the_holder():
            try:
                wait_until(lambda: f"with no claim. cuda0 ({gpu.uuid}) is held" in caplog.text, 30)
                started_early.append(threadctx.cuda_initialized())
            finally:
                others.kill(holder)

        started_early = []
        ender = threading.Thread(target=end_the_holder)
        ender.start()
        claim_gpu(0, per_gpu=1)
        ender.join()
    assert (started_early, claims()) == ([False], {os.getpid(): gpu.uuid})


def see(order):
    os.environ["CUDA_VISIBLE_DEVICES"] = order


@pytest.mark.simulated_gpus(4)
def test_64_at_once_split_evenly_however_they_number_the_gpus(scale):
    orders = ["3,2,1,0", "1,0,3,2", "0,1,2,3"]
    for order in orders:
        see(order)
        devices()  # the forks remember the answers, and so reach their claims together

    def start_together(order):
        see(order)
        os.close(starter)
        os.read(gate, 1)

    for _ in range(2 * scale):
        gate, starter = os.pipe()
        with Claimants() as crowd:
            for number in range(64):
                crowd.start(partial(start_together, orders[number % 3]))
            os.close(starter)
            assert Counter(crowd.wait_for(64).values()) == evenly(16)
            assert claims() == crowd.holding
        os.close(gate)
        assert claims() == {}


@pytest.mark.simulated_gpus(4)
def test_under_random_kills_the_cap_holds_and_nobody_is_stuck(scale):
    chance, full = random.Random(16), evenly(2)
    with Claimants() as crowd:
        for _ in range(60 * scale):
            while len(crowd.alive) < 14:
                newest = crowd.start(per_gpu=2)
            time.sleep(chance.choice([0, 0.001, 0.003, 0.02]))  # to catch some in their turn
            assert not Counter(crowd.listen().values()) - full
            crowd.kill(chance.choice([newest, *sorted(crowd.alive)[:3]]))
        while crowd.alive:
            holding = crowd.wait_for(min(8, len(crowd.alive)))
            assert not Counter(holding.values()) - full
            crowd.kill(chance.choice(sorted(holding)))


@pytest.mark.real_gpu
def test_an_older_pytorch_counts_again():
    import functools

    import torch

    # As it was up to version 2.3, when it remembered its first answer.
    torch.cuda.device_count = functools.lru_cache(maxsize=1)(torch.cuda.device_count)
    assert torch.cuda.device_count() == len(devices())
    assert not threadctx.cuda_initialized()
    claim_gpu()
    assert torch.cuda.device_count.cache_info().currsize == 0
    assert (torch.ones(2, device="cuda").sum().item(), torch.cuda.device_count()) == (2, 1)
