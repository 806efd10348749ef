"""Every call ends, whatever its model, its callback or its neighbours do."""

import asyncio
import contextlib
import contextvars
import gc
import os
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
from support import on_thread, program, wait_until
from support.served import held, together

from threadctx import PoolFullError, ReplicaPool, ThreadCtxError
from threadctx._serving import replica_pool

pytestmark = pytest.mark.timeout(120)


class Panic(BaseException):
    """As a Rust extension's is, it is not an Exception."""


def no_threads():
    return mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("no thread"))


@pytest.mark.parametrize("kind", [Panic, SystemExit, KeyboardInterrupt, asyncio.CancelledError])
def test_a_base_exception_fails_only_its_own_call(kind):
    def model(items):
        if "bad" in items:
            raise kind
        return items

    with ReplicaPool(lambda: model, max_batch_size=8) as pool:
        first, bad, last = together(pool, ["a", "bad", "b"])
        assert (first.result(), type(bad.exception()), last.result()) == ("a", kind, "b")


def test_a_callback_holds_up_no_call_and_may_wait_for_another(caplog):
    seen, go = [], threading.Event()
    with ReplicaPool(lambda: list, max_batch_size=8) as pool:
        with held(pool):
            futures = [pool.submit(n) for n in range(4)]
            futures[0].add_done_callback(lambda _: sys.exit())
            futures[1].add_done_callback(
                lambda _: (go.wait(), seen.append(pool.submit(9).result()))
            )
        assert [future.result(60) for future in [*futures, pool.submit(4)]] == [0, 1, 2, 3, 4]
        go.set()
        wait_until(lambda: seen)
    assert (seen, "SystemExit" in caplog.text) == ([9], True)


def test_calls_end_when_no_thread_can_start():
    seen = []
    with no_threads():
        pool = ReplicaPool(lambda: abs, 2)
    with pool:
        with no_threads():
            with pytest.raises(ThreadCtxError, match="could not start a thread"):
                pool.submit(-2).result(60)
        assert pool.submit(-3).result(60) == 3
        with contextlib.ExitStack() as later:
            with held(pool):
                futures = [pool.submit(-n) for n in range(20)]
                futures[-1].add_done_callback(seen.append)
                later.enter_context(no_threads())
            assert not wait(futures, 60).not_done
            wait_until(lambda: seen)
    assert seen == futures[-1:]


def test_a_replica_is_free_before_its_caller_wakes():
    async def one_at_a_time():
        return [await pool.acall(-n) for n in range(1000)]

    with ReplicaPool(lambda: abs, max_waiting=0) as pool:
        assert asyncio.run(one_at_a_time()) == list(range(1000))
        assert [pool.submit(-n).result() for n in range(1000)] == list(range(1000))
        with held(pool), pytest.raises(PoolFullError):
            pool(1)


def test_a_stuck_batch_holds_up_no_free_replica_and_no_reload(monkeypatch):
    monkeypatch.setattr(replica_pool, "_RELOAD_PATIENCE", 0.1)
    is_stuck, go, models = threading.Event(), threading.Event(), weakref.WeakSet()

    def load():
        def model(items):
            if "slow" in items:
                is_stuck.set(), go.wait()
            return items

        models.add(model)
        return model

    with ReplicaPool(load, 4, max_batch_size=64) as pool:
        try:
            (slow, *_) = together(pool, ["slow", *range(30)])
            is_stuck.wait()
            assert [pool.submit(n).result(20) for n in range(3)] == [0, 1, 2]
            assert pool(3) == 3
            pool.reload()
            assert len(models) == 5
        finally:
            go.set()
        assert (slow.result(), len(models)) == ("slow", 4)


WAYS_TO_WAIT = {
    "call": lambda pool, item: pool(item),
    "map": lambda pool, item: next(pool.map([item])),
    "future": lambda pool, item: pool.submit(item).result(),
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT.values(), ids=WAYS_TO_WAIT)
def test_a_wait_that_could_never_end_raises(way):
    def hop(route):
        return way(route[0], route[1:]) if route else "done"

    with ReplicaPool(lambda: hop) as one, ReplicaPool(lambda: hop, 2) as two:
        for start in WAYS_TO_WAIT.values():
            for route in ([one], [two, one], [two, two, two]):
                with pytest.raises(ThreadCtxError, match="wait for ever"):
                    start(one, route)
            assert start(one, [two, two]) == "done"


def test_a_long_wait_that_can_end_does_not_raise():
    with ReplicaPool(lambda: time.sleep) as slow, ReplicaPool(lambda: slow, 3) as outer:
        assert list(outer.map([0.12] * 3)) == [None] * 3


def test_of_two_pools_that_call_each_other_one_call_fails():
    both = threading.Barrier(2, timeout=60)

    def hop(other):
        return other and (both.wait(), other(None))[1]

    with ReplicaPool(lambda: hop) as one, ReplicaPool(lambda: hop) as two:
        errors = [future.exception() for future in (one.submit(two), two.submit(one))]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", "ThreadCtxError"]


@pytest.mark.fresh_process
@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize("way", WAYS_TO_WAIT.values(), ids=WAYS_TO_WAIT)
def test_close_works_from_a_signal_handler(way):
    chance = random.Random(0)
    for _ in range(60):
        pool = ReplicaPool(lambda: list, 2, max_batch_size=4)
        signal.signal(signal.SIGALRM, lambda *_, pool=pool: pool.close())
        with pytest.raises(ThreadCtxError, match="closed"):
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 3e-3))
            while True:
                pool.submit(1), pool.submit(2)
                assert way(pool, 3) == 3
        pool.close()


@pytest.mark.fresh_process
@pytest.mark.timeout(120, method="thread")
def test_close_works_from_a_handler_that_runs_under_the_schedulers_lock():
    """The collector can run one there. Comparing two keys stands in for it."""

    class Key:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            pool.close()
            return True

    pool = ReplicaPool(lambda: list, max_batch_size=4)
    pool._prepare = lambda args, _: replica_pool._Arguments(args, {}, Key())
    started, release = threading.Event(), threading.Event()

    def hold(*_):
        return [started.set(), release.wait()]

    with ThreadPoolExecutor(1) as other:
        other.submit(pool._scheduler.call_on, None, pool._prepare((0,), {}), hold)
        started.wait()
        futures = [pool.submit(1), pool.submit(2)]
        release.set()
    assert [future.result(60) for future in futures] == [1, 2]
    pool.close()


def test_queueing_and_cancelling_do_not_search_the_queue():
    comparisons = []

    class Key:
        def __init__(self, number):
            self.number = number

        def __hash__(self):
            comparisons.append(None)
            return self.number

    with ReplicaPool(lambda: list, max_batch_size=2) as pool:
        pool._prepare = lambda args, _: replica_pool._Arguments(args, {}, Key(args[0]))
        with held(pool):
            futures = [pool.submit(n) for n in range(2000)]
            random.Random(0).shuffle(futures)
            assert all(future.cancel() for future in futures[:1000])
        assert not wait(futures, 60).not_done
    assert (len(comparisons), pool.stats()["calls"]) == (2000, 1000)


@pytest.mark.parametrize(
    "way", [*WAYS_TO_WAIT.values(), lambda pool, item: asyncio.run(pool.acall(item))]
)
def test_a_handled_error_keeps_nothing_of_the_models(way):
    made = []

    def model(item):
        made.append(weakref.ref(activations := threading.Event()))
        raise MemoryError(type(activations))

    async def handle():
        with contextlib.suppress(MemoryError):
            await pool.acall(1)

    gc.disable()
    try:
        with ReplicaPool(lambda: model) as pool:
            with contextlib.suppress(MemoryError):
                way(pool, 1) if way in WAYS_TO_WAIT.values() else asyncio.run(handle())
            # With no GIL, what a sleeping thread made is freed only by a collection.
            collect = int if getattr(sys, "_is_gil_enabled", lambda: True)() else gc.collect
            wait_until(lambda: (collect(), made[0]() is None)[1], 10)
    finally:
        gc.enable()


def test_a_waiting_call_that_runs_alone_has_its_callers_variables():
    name = contextvars.ContextVar("name", default="nobody")

    def ask(who):
        name.set(who)
        return pool()

    with ReplicaPool(lambda: name.get) as pool, ThreadPoolExecutor(4) as threads:
        with held(pool):
            answers = threads.map(ask, "abcd")
            wait_until(lambda: pool.stats()["waiting"] == 4)
        assert list(answers) == list("abcd")


def test_threads_do_not_grow_with_calls_or_callbacks():
    before, counts = threading.active_count(), []
    with ReplicaPool(lambda: abs, 3) as pool:
        for n in range(300):
            pool.submit(n).add_done_callback(
                lambda _: (time.sleep(0.001), counts.append(threading.active_count()))
            )
    assert (len(counts), max(counts) <= before + 4) == (300, True)


@pytest.mark.fresh_process
def test_a_forked_child_does_not_wait_for_its_parents_callers():
    with ReplicaPool(lambda: time.sleep) as pool, ThreadPoolExecutor(4) as threads:
        callers = threads.map(pool, [0.002] * 200)
        for _ in range(5):
            if not (child := os.fork()):
                os._exit(bool(pool(0) or on_thread(pool, 0) or pool.submit(0).result()))
            assert os.waitpid(child, 0)[1] == 0
        list(callers)


@pytest.mark.gevent
def test_a_timeout_of_gevents_inside_a_model():
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, threadctx

        def model(items):
            with gevent.Timeout(0.02):
                gevent.sleep(max(items))
            return items

        def ask(seconds):
            try:
                return pool(seconds)
            except gevent.Timeout:
                return "late"

        with threadctx.ReplicaPool(lambda: model, 2, max_batch_size=8) as pool:
            print(*(each.get() for each in [gevent.spawn(ask, n % 3 // 2) for n in range(9)]))
    """
    assert program(source).stdout.split() == ["0", "0", "late"] * 3
