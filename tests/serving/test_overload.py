"""Large requests, late calls, bad items and failing GPUs."""

import asyncio
import gc
import itertools
import random
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest
from support import program, wait_until
from support.served import back_ends, check, held, ids, together
from support.sticky_errors import cause_sticky_error

from threadctx import DriverError, PoolFullError, ReplicaPool, ThreadCtxError, failing_gpus
from threadctx._serving.requests import Request
from threadctx.driver import get_device, synchronize


@back_ends
def test_a_request_is_taken_or_refused_whole(backend):
    served, xs = backend(), [ids(n, 1 + n % 2) for n in range(30)]
    items = list(map(served.take, xs))
    with served.make(max_batch_size=4, max_waiting=8) as pool:
        for answers in (pool.many(items), asyncio.run(pool.amany(items))):
            for answer, x in zip(answers, xs):
                check(answer, x)
        check(pool(served.take(ids(0, 11))), ids(0, 11))
        with held(pool), pytest.raises(PoolFullError):
            pool.many(items[:9])
        stats = pool.stats()
        assert (stats["calls"], stats["rejected"], stats["waiting"], pool.many([])) == (
            61,
            9,
            0,
            [],
        )
        assert (stats["errors"], stats["run_seconds"] > 0, stats["queue_seconds"] > 0) == (0, 1, 1)


@back_ends
def test_a_call_that_has_waited_too_long_is_dropped(backend):
    served = backend()
    x = served.take(ids(0))
    with served.make(queue_timeout=0.05, max_batch_size=2) as pool:
        with held(pool):
            for way in (pool, lambda x: pool.submit(x).result(), lambda x: pool.many([x] * 5)):
                with pytest.raises(PoolFullError, match="queue_timeout"):
                    way(x)
        assert (pool.stats()["rejected"], pool.stats()["calls"]) == (7, 0)


def test_a_large_request_waits_as_one_entry_until_its_turn():
    items = list(range(1000))
    with ReplicaPool(lambda: lambda xs, by: [x * by for x in xs], max_batch_size=8) as pool:
        with ThreadPoolExecutor(3) as others, held(pool):
            before = count_requests()
            answers = [others.submit(pool.many, items, by=by) for by in (2, 3)]
            answers.append(others.submit(asyncio.run, pool.amany(items[:13], by=2)))
            wait_until(lambda: pool.stats()["waiting"] == 2013)
            assert count_requests() - before < 10
        right = [[x * 2 for x in items], [x * 3 for x in items], [x * 2 for x in items[:13]]]
        assert [each.result() for each in answers] == right
        assert (pool.stats()["waiting"], pool.stats()["batches"]) == (0, 252)


@pytest.mark.parametrize("count", [2, 20])
def test_a_refused_request_frees_its_items_without_the_collector(count):
    def is_freed(pool):
        items = [np.zeros(1) for _ in range(count)]
        last = weakref.ref(items[-1])
        with suppress(ThreadCtxError):
            pool.many(items)
        del items
        return last() is None

    gc.disable()
    try:
        with ReplicaPool(lambda: list, max_batch_size=8, max_waiting=0) as pool, held(pool):
            assert is_freed(pool)
        assert is_freed(pool)  # it is closed
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(3))
def test_in_an_overload_each_request_runs_whole_or_not_at_all(seed):
    ran, chance = [], random.Random(seed)

    def model(items):
        time.sleep(0.002)
        ran.extend(number for number, _ in items)
        return [at for _, at in items]

    async def ask(number, count, way):
        await asyncio.sleep(number / 2000)
        items = [(number, at) for at in range(count)]
        call = asyncio.to_thread(pool.many, items) if way == "thread" else pool.amany(items)
        try:
            assert await asyncio.wait_for(call, 0.005 if way == "leaves" else 60) == [*range(count)]
        except PoolFullError:
            refused[number] = count
        except asyncio.TimeoutError:
            assert way == "leaves"
        else:
            served[number] = count

    async def flood():
        ways, counts = ["thread", "task", "task", "leaves"], [1, 2, 3, 8, 9, 40]
        asking = [ask(n, chance.choice(counts), chance.choice(ways)) for n in range(300)]
        await asyncio.gather(*asking)

    served, refused = {}, {}
    with ReplicaPool(
        lambda: model, 2, max_batch_size=8, max_waiting=300, queue_timeout=0.03
    ) as pool:
        asyncio.run(flood())
    counts, stats = Counter(ran), pool.stats()
    assert {number: counts[number] for number in served} == served != {}
    assert {counts[number] for number in refused} == {0}
    assert (stats["waiting"], stats["calls"]) == (0, len(ran))
    assert stats["rejected"] >= sum(refused.values())


def count_requests():
    return sum(type(each) is Request for each in gc.get_objects())


def test_a_request_that_has_started_is_finished_and_map_is_never_late():
    with ReplicaPool(lambda: time.sleep, queue_timeout=0.05, max_waiting=1) as pool:
        assert pool.many([0.03] * 8) == list(pool.map([0.03] * 8)) == [None] * 8
    for bad in (0, "1", True):
        with pytest.raises(ValueError, match="seconds"):
            ReplicaPool(lambda: abs, queue_timeout=bad)


def test_single_calls_go_first_and_the_bulk_does_not_starve():
    order = []
    with ReplicaPool(lambda: order.append) as pool, ThreadPoolExecutor(1) as other:
        with held(pool):
            other.submit(pool.many, list("bbb"))
            wait_until(lambda: pool.stats()["waiting"] == 3)
            futures = [pool.submit("s") for _ in range(9)]
        futures[-1].result()
    assert "".join(order) == "ssssbssssbsb"


def test_map_fills_its_batches_and_takes_keywords():
    sizes = []

    def model(items, scale):
        time.sleep(0.01)
        sizes.append(len(items))
        return [item * scale for item in items]

    with ReplicaPool(lambda: model, max_batch_size=32, max_waiting=2) as pool:
        assert list(pool.map(range(200), scale=2)) == list(range(0, 400, 2))
        with pytest.raises(TypeError, match="list of items"):
            pool.many("one text", scale=2)
    assert max(sizes) == 32


def test_a_failed_batch_is_halved_and_its_items_are_put_back():
    @dataclass
    class Picture:
        pixels: object
        notes: dict

    def model(pictures):
        runs.append(len(pictures))
        for picture in pictures:
            picture.notes["seen"].append(1)
            picture.pixels /= 2
        return [(each.pixels[0], len(each.notes["seen"])) for each in pictures]

    runs, items = [], [Picture(None if n == 40 else np.ones(2), {"seen": []}) for n in range(64)]
    with ReplicaPool(lambda: model, max_batch_size=64) as pool:
        futures = together(pool, items)
    assert [each.exception() or each.result() for each in futures].count((0.5, 1)) == 63
    assert (len(runs), pool.stats()["errors"]) == (13, 1)


def test_results_with_no_order_are_refused_and_each_lone_call_has_a_reason():
    with ReplicaPool(lambda: set, max_batch_size=2) as pool:
        with pytest.raises(ThreadCtxError, match="in their order"):
            pool(1)
    with ReplicaPool(lambda: lambda items, **_: items, max_batch_size=2) as pool, held(pool):
        pool.submit(1, tags=[]), pool.submit(1, tags=1), pool.submit(1, tags=2)
    assert sorted(pool.stats()["not_batched_because"].values()) == [1, 2]


def test_ctrl_c_cancels_what_is_waiting():
    with pytest.raises(KeyboardInterrupt), ReplicaPool(lambda: time.sleep) as pool:
        futures = [pool.submit(0.2) for _ in range(50)]
        raise KeyboardInterrupt
    assert sum(future.cancelled() for future in futures) > 40


def test_each_replica_has_one_thread_which_has_ended_when_python_does():
    with ReplicaPool(lambda: threading.current_thread, 2) as pool, ThreadPoolExecutor(8) as callers:
        threads = set(callers.map(lambda _: pool(), range(200)))
    assert ({(each.name, each.is_alive()) for each in threads}, len(threads) <= 2) == (
        {("threadctx pool", False)},
        True,
    )
    source = """
        import atexit, threading
        atexit.register(lambda: print(threading.active_count(), pool(-2)))
        import threadctx
        pool = threadctx.ReplicaPool(lambda: abs)
    """
    assert program(source).stdout.split() == ["1", "2"]


@pytest.mark.parametrize("count", [4, 8])
@pytest.mark.simulated_gpus(8)
def test_a_full_gpu_is_set_aside_until_it_recovers_and_bad_requests_harm_none(count):
    is_full = [True]

    def model(n):
        if get_device() == 1 and is_full:
            raise MemoryError
        time.sleep(0.005 if n % count or is_full else -1)
        return get_device()

    def outcomes(calls):
        return [each.exception() for each in [callers.submit(pool, n) for n in range(calls)]]

    with ReplicaPool(lambda: model, devices=range(count)) as pool, ThreadPoolExecutor(8) as callers:
        assert (sum(map(bool, outcomes(600))) < 30, list(failing_gpus())) == (True, [1])
        is_full.clear()
        wait_until(lambda: pool(1) == 1)
        assert (sum(map(bool, outcomes(200))), failing_gpus()) == (200 // count, {})


@pytest.mark.simulated_gpus(2)
def test_a_sticky_error_fails_later_calls_at_once():
    ticks = itertools.count()

    def model():
        next(ticks), cause_sticky_error(), synchronize()

    with ReplicaPool(lambda: model, devices=1) as pool:
        with pytest.raises(DriverError):
            pool()
        with pytest.raises(DriverError, match="Only a new process"):
            pool()
    assert (next(ticks), list(failing_gpus())) == (1, [1])
