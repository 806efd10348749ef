from collections import Counter

import pytest

from threadctx import Device, DriverError, gpu_context
from threadctx._gpus import health, workers
from threadctx._gpus.assignment import LeastBusy

A, B, C = (Device(index, "GPU", f"GPU-{index}", "", 1) for index in range(3))
ERROR = DriverError("It is busy.", 46, "CUDA_ERROR_DEVICE_UNAVAILABLE", "cuDevicePrimaryCtxRetain")


def chosen(gpus, size, held):
    return next(iter(workers.least_held(workers.open_to_another(gpus, held, size), held)), None)


@pytest.fixture(autouse=True)
def healthy_afterwards():
    yield
    health.forget()


@pytest.mark.simulated_gpus(3)
def test_a_request_gets_the_least_busy_gpu_that_has_waited_longest():
    gpus = LeastBusy(list(map(gpu_context, range(3))))
    taken = [gpus.take() for _ in range(4)]
    assert [gpu.device for gpu, _ in taken] == [0, 1, 2, 0]
    del taken[:3]
    assert [gpu.device for gpu, _ in [gpus.take() for _ in range(4)]] == [1, 2, 0, 1]


def test_a_gpu_that_is_listed_twice_gets_twice_the_workers():
    held = ["one that is no longer listed"]
    for _ in range(9):
        held.append(chosen([A, A, B], 10, held))
    assert Counter(held[1:]) == {A: 6, B: 3}


def test_a_released_gpu_goes_to_the_next_worker_unless_it_failed():
    assert [chosen([A, B, C], 3, held) for held in ([], [A], [A, B], [A, C])] == [A, B, C, B]
    health.set_aside(1, ERROR)
    assert chosen([A, B, C], 3, [A, C]) is None


def test_which_gpus_can_lose_a_worker():
    assert workers.most_held([A, B, C], [A, A, B, B, C, *"xxx"], among=[A, B, C]) == {A, B}
    assert workers.most_held([A, B, C], [A, A, A, B, B, C], among=[B, C]) == {B}
    assert workers.most_held([A, A, B], [A] * 4 + [B] * 2, among=[A, B]) == {A}
    assert workers.most_held([A, B], [], among=[]) == set()


def test_a_failing_gpus_share_of_the_workers_stays_empty():
    health.set_aside(0, ERROR)
    for size, expected in {1: [B], 2: [B, C], 3: [B, C], 4: [B, C, B], 6: [B, C, B, C]}.items():
        held = []
        while len(held) < size and (gpu := chosen([A, B, C], size, held)):
            held.append(gpu)
        assert held == expected


def test_the_delay_grows_and_a_short_recovery_does_not_reset_it(monkeypatch):
    now, delays = [0.0], []
    monkeypatch.setattr(health, "monotonic", lambda: now[0])
    for turn in range(8):
        health.set_aside(0, ERROR), health.set_aside(0, ERROR)
        delays.append(health.wait_for(0))
        now[0] += delays[-1]
        if turn % 2:
            health.restore(0)
    now[0] += 100
    health.set_aside(0, ERROR)
    assert [*delays, health.wait_for(0)] == [1, 2, 4, 8, 16, 32, 60, 60, 1]
