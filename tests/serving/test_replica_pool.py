import gc
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import cuda, in_fork, on_thread, program, wait_until
from support.faults import break_gpus, mend_gpus
from support.served import held, together

from threadctx import DriverError, ReplicaPool, ThreadCtxError, failing_gpus, gpu_context, inherit
from threadctx.driver import get_device


def on_its_gpu():
    weights = cuda.alloc()
    return lambda: cuda.context_of(weights) == cuda.current() and get_device()


@pytest.mark.any_gpus
def test_a_replica_on_each_gpu():
    with inherit(), gpu_context(2), ReplicaPool(on_its_gpu, devices="all") as pool:
        assert [pool() for _ in range(3)] + [pool.submit().result() for _ in range(3)] == [
            0,
            1,
            2,
        ] * 2
        assert (pool.stats()["devices"], get_device()) == ({0: 2, 1: 2, 2: 2}, 2)
    with gpu_context(1):
        pool = ReplicaPool(on_its_gpu, 2)
    assert (on_thread(pool), pool.submit().result(), cuda.stack()) == (1, 1, [])


@pytest.mark.simulated_gpus(3)
def test_a_failing_gpu_gets_its_replica_when_it_returns():
    break_gpus(0)
    pool = ReplicaPool(on_its_gpu, devices="all")
    assert ({pool() for _ in range(9)}, list(failing_gpus())) == ({1, 2}, [0])
    assert ReplicaPool(on_its_gpu, 1, devices="all")() == 1
    with pytest.raises(DriverError, match="UNAVAILABLE"):
        ReplicaPool(on_its_gpu, devices=0)
    mend_gpus(0)
    wait_until(lambda: pool() == 0)
    assert failing_gpus() == {}


@pytest.mark.simulated_gpus(2)
def test_reloading_fails_no_call_and_frees_the_old_replicas():
    version, alive, done = [1], set(), threading.Event()

    class Model:
        def __init__(self):
            if version[0] == "spoilt" and get_device() == 1:
                raise OSError("no weights")
            self.version, self.gpu = version[0], get_device()
            alive.add(id(self))

        def __call__(self):
            time.sleep(0.001)
            return self.version

        def __del__(self):
            if id(self) in alive and get_device() == self.gpu:
                alive.remove(id(self))

    def keep_calling():
        while not done.is_set():
            assert pool() in (1, 2)

    with ReplicaPool(Model, devices="all") as pool, ThreadPoolExecutor() as threads:
        callers = [threads.submit(keep_calling) for _ in range(4)]
        try:
            version[0] = "spoilt"
            with pytest.raises(OSError, match="no weights"):
                pool.reload()
            assert ({pool() for _ in range(9)}, len(alive)) == ({1}, 2)
            version[0] = 2
            pool.reload()
            assert ({pool() for _ in range(9)}, len(alive)) == ({2}, 2)
        finally:
            done.set()
        assert [caller.exception() for caller in callers] == [None] * 4
    assert alive == set()


@pytest.mark.simulated_gpus(2)
def test_a_model_that_only_the_collector_frees_is_freed_on_its_own_gpu():
    freed = []

    class Model:
        def __init__(self):
            self.gpu, self.cycle = get_device(), self

        def __call__(self):
            pass

        def __del__(self):
            freed.append((self.gpu, get_device()))

    gc.disable()
    with ReplicaPool(Model, 4, devices="all") as pool:
        pool.reload()
    assert sorted(freed) == [(0, 0)] * 4 + [(1, 1)] * 4


def test_options_are_joined_only_if_equal_and_no_shape_starves():
    batches = []

    def model(items, scale=1):
        batches.append((scale, len(items)))
        return [item * scale for item in items]

    with ReplicaPool(lambda: model, max_batch_size=4) as pool:
        with held(pool):
            futures = [pool.submit(n, scale=scale) for scale in (2, 2.0, 3) for n in range(6)]
        assert [future.result() for future in futures] == [*range(0, 12, 2)] * 2 + [
            *range(0, 18, 3)
        ]
    assert batches == [(2, 4), (2.0, 4), (3, 4), (2, 2), (2.0, 2), (3, 2)]


def test_a_crowd_that_calls_again_at_once_lets_a_rare_shape_in():
    done = threading.Event()

    def model(items, scale=1):
        time.sleep(0.001)
        return [item * scale for item in items]

    def keep_calling(number):
        while not done.is_set():
            assert pool(number) == number

    with ReplicaPool(lambda: model, 4, max_batch_size=16) as pool, ThreadPoolExecutor(40) as crowd:
        callers = [crowd.submit(keep_calling, number) for number in range(40)]
        try:
            wait_until(lambda: pool.stats()["calls"] > 5 * pool.stats()["batches"])
            assert [pool.submit(n, scale=2).result(60) for n in range(20)] == [*range(0, 40, 2)]
        finally:
            done.set()
        assert [caller.exception(60) for caller in callers] == [None] * 40


def test_a_buffer_that_the_replica_uses_again_is_copied():
    buffer = np.zeros((4, 2))

    def model(items):
        buffer[: len(items)] = np.array(items)[:, None]
        return buffer[: len(items)]

    with ReplicaPool(lambda: model, max_batch_size=4) as pool:
        assert [row[0] for row in list(pool.map(range(20)))] == list(range(20))


def test_map_gives_what_came_before_an_error():
    def items():
        yield from (1, 2)
        raise OSError

    with ReplicaPool(lambda: lambda n: 2 // n) as pool:
        for source, error in ((items(), OSError), ([1, 2, 0, 1], ZeroDivisionError)):
            results = pool.map(source)
            assert list(itertools.islice(results, 2)) == [2, 1]
            with pytest.raises(error):
                next(results)


@pytest.mark.loops
def test_acall_on_trio_needs_no_thread_for_each_caller():
    import trio

    answers = {}

    async def ask(n):
        answers[n] = await pool.acall(n), threading.active_count()

    async def main():
        async with trio.open_nursery() as nursery:
            for n in range(200):
                nursery.start_soon(ask, n)
        with held(pool), trio.move_on_after(0.01):
            await ask(-1)

    threads = threading.active_count()
    with ReplicaPool(lambda: list, max_batch_size=16) as pool:
        trio.run(main)
    assert [answers[n][0] for n in sorted(answers)] == list(range(200))
    assert (max(count for _, count in answers.values()) <= threads + 2, pool.stats()["calls"]) == (
        True,
        200,
    )


def test_callbacks_may_use_the_pool():
    results = []
    with ReplicaPool(lambda: abs) as pool:
        (future,) = together(pool, [-1])
        future.add_done_callback(lambda _: (results.append(pool(-2)), pool.close()))
        wait_until(lambda: results)
    assert results == [2]


@pytest.mark.fresh_process
def test_signals_and_forks_leave_it_usable():
    def interrupt(*_):
        raise KeyboardInterrupt

    pool = ReplicaPool(lambda: list, max_batch_size=4)
    pool.submit(0).result()
    previous = signal.signal(signal.SIGUSR1, interrupt)
    with held(pool):
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        with pytest.raises(KeyboardInterrupt):
            pool(1)
        assert pool.stats()["waiting"] == 0
        assert in_fork(lambda: (pool(2), pool.submit(3).result(30))) == (2, 3)
    signal.signal(signal.SIGUSR1, previous)
    assert pool(4) == 4


def test_submitted_calls_finish_before_the_program_ends():
    source = """
        import time, threadctx
        pool = threadctx.ReplicaPool(lambda: lambda n: (time.sleep(0.05), print(n)))
        [pool.submit(n) for n in range(3)]
    """
    assert program(source).stdout.split() == ["0", "1", "2"]


def test_misuse():
    for options in ({"size": 0}, {"max_batch_size": 1.5}, {"max_waiting": -1}):
        with pytest.raises(ValueError, match="whole number"):
            ReplicaPool(lambda: abs, **options)
    with pytest.raises(TypeError, match="loads the model"):
        ReplicaPool("model")
    with pytest.raises(TypeError, match="cannot be called"):
        ReplicaPool(dict)
    with ReplicaPool(lambda: sum, max_batch_size=2) as pool:
        with pytest.raises(TypeError, match="one item"):
            pool(1, 2)
        with pytest.raises(ThreadCtxError, match="one result for each item"):
            pool(1)
    with (
        ReplicaPool(lambda: lambda: pool()) as pool,
        pytest.raises(ThreadCtxError, match="own pool"),
    ):
        pool()


@pytest.mark.real_gpu
def test_a_callers_own_stream_is_ordered_with_the_replicas_work():
    import torch

    def slowly(x):
        torch.cuda._sleep(5_000_000)
        return x + 1

    with ReplicaPool(lambda: slowly, devices=0) as pool, torch.cuda.stream(torch.cuda.Stream()):
        assert [pool(slowly(torch.full([1], n, device="cuda"))).item() for n in range(5)] == [
            *range(2, 7)
        ]
