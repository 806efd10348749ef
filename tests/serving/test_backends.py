"""What every serving pool does, whichever library is behind it."""

import asyncio
import gc
import itertools
import os
import random
import sys
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import numpy as np
import pytest
from support import wait_until
from support.served import BAD, back_ends, check, expected, held, ids, together

from threadctx import PoolFullError, ThreadCtxError


def gained(pool, before, name):
    return pool.stats()[name] - before[name]


@back_ends
def test_batches(backend):
    served = backend()
    with served.make(max_batch_size=8) as pool:
        # Whoever queued meanwhile, by shape, and with no shape left until last.
        xs = [ids(n) for n in range(20)] + [ids(n, length=5) for n in range(3)]
        pool.warm_up(served.take(xs[-1]))
        for _ in range(5):
            before, order = pool.stats(), []
            with held(pool):
                futures = [pool.submit(served.take(x)) for x in xs]
                for number, future in enumerate(futures):
                    future.add_done_callback(
                        lambda _, number=number, order=order: order.append(number)
                    )
                assert pool.stats()["waiting"] == 23
            for future, x in zip(futures, xs):
                check(future.result(120), x)
        assert (gained(pool, before, "batches") <= 4, gained(pool, before, "calls")) == (True, 23)
        assert pool.stats()["not_batched_because"] == before["not_batched_because"]

        # Each caller has memory of its own, and callers may differ in their rows.
        xs = [ids(rows, rows) for rows in (1, 3, 2, 11, 1)]
        answers = [future.result(120) for future in together(pool, map(served.take, xs))]
        for answer in answers:
            assert np.asarray(answer).base is None or np.asarray(answer).base.shape == answer.shape
        list(pool.map(served.take(ids(n)) for n in range(40)))
        for answer, x in zip(answers, xs):
            check(answer, x)

        if served.refuses_bad_ids:
            xs = [ids(1), ids(2) + BAD, ids(3)]
            first, bad, last = together(pool, map(served.take, xs))
            check(first.result(120), xs[0]), check(last.result(120), xs[2])
            assert isinstance(bad.exception(120), (IndexError, RuntimeError))


@back_ends
def test_the_ways_to_call(backend):
    served = backend()
    for options in ({}, {"max_batch_size": 4}):
        pool, x = served.make(2, **options), ids(7)
        pool.warm_up(served.take(x))
        check(pool(served.take(x)), x)
        check(asyncio.run(pool.acall(served.take(x))), x)

        read = []
        endless = (read.append(n) or served.take(ids(n)) for n in itertools.count())
        results = pool.map(endless)
        assert read == []
        for n, answer in zip(range(50), results):
            check(answer, ids(n))
        assert len(read) < 50 + 20
        results.close()

        with held(pool):
            last = pool.submit(served.take(x))
            closer = threading.Thread(target=pool.close)
            closer.start()
            wait_until(lambda pool=pool: pool._scheduler.is_closed)
        closer.join()
        check(last.result(0), x)
        for call in (pool, pool.submit):
            with pytest.raises(ThreadCtxError, match="closed"):
                call(served.take(x))
        assert pool.stats()["calls"] > 52


@back_ends
def test_a_full_queue_and_cancelling(backend):
    served, others = backend(), set(threading.enumerate())
    pool, x = served.make(max_waiting=2), served.take(ids(0))
    before = pool.stats()

    async def give_up(pool):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pool.acall(x), 0.01)

    with held(pool):
        asyncio.run(give_up(pool))
        dropped, kept = pool.submit(x), pool.submit(x)
        for call in (pool, pool.submit):
            with pytest.raises(PoolFullError, match="max_waiting"):
                call(x)
        assert (dropped.cancel(), pool.stats()["waiting"]) == (True, 1)
    check(kept.result(120), ids(0))
    assert gained(pool, before, "calls") == 1
    assert len(list(pool.map([x] * 20))) == 20

    gone, threads = (
        weakref.ref(pool),
        lambda: [t for t in set(threading.enumerate()) - others if "pool" in t.name],
    )
    gc.disable()
    try:
        del pool, call
        assert gone() is None
    finally:
        gc.enable()
    wait_until(lambda: not threads(), 10)


@back_ends
def test_a_crowd(backend, scale, real):
    """Mixed shapes, bad items, cancellations, reloads and closing."""
    served = backend()
    is_quick = real or (type(served).__name__ == "Callables" and "ASAN_OPTIONS" not in os.environ)
    calls = (100_000 if is_quick else 4000) * scale
    xs = [
        ids(n, 1 + n % 7 // 5, 2 + n % 4) + BAD * (n % 50 == 0 and served.refuses_bad_ids)
        for n in range(200)
    ]
    items = [(x, served.take(x), np.asarray(x).max() < BAD and expected(x)) for x in xs]

    def ask(pool, seed, count):
        chance = random.Random(seed)
        for _ in range(count):
            x, item, right = chance.choice(items)
            try:
                if (way := chance.random()) < 0.7:
                    answer = pool(item)
                else:
                    future = pool.submit(item)
                    if way > 0.95:
                        future.cancel()
                    answer = future.result(120)
                assert abs(np.asarray(answer) - right).max() < 1e-5
                assert answer.shape == right.shape
            except CancelledError:
                assert way > 0.95
            except (IndexError, RuntimeError):
                assert x.max() >= BAD
            if hasattr(pool, "reload") and way < 0.0001:
                pool.reload()

    blocks = []
    with served.make(3, max_batch_size=16) as pool, ThreadPoolExecutor(20) as callers:
        for part in range(4):
            for future in [
                callers.submit(ask, pool, 20 * part + n, calls // 80) for n in range(20)
            ]:
                future.result()
            gc.collect()
            blocks.append(sys.getallocatedblocks())
        stats = pool.stats()
        late = [callers.submit(ask, pool, n, calls) for n in range(20)]
        pool.close()
        assert {type(future.exception()) for future in late} == {ThreadCtxError}
    print(stats, blocks)
    assert (stats["waiting"], stats["batches"] < stats["calls"]) == (0, True)
    assert blocks[3] - blocks[2] < calls / 4  # a call that kept one object would pass it
