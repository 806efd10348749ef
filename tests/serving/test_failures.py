"""Every kind of exception, at every step of a call, for each back end."""

import asyncio
import contextlib
import gc
import logging
import random
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from unittest import mock

import pytest
from support import wait_until
from support.served import back_ends, check, held, ids

from threadctx import ThreadCtxError
from threadctx._serving.backend import NotJoined

KINDS = (
    *(ValueError, MemoryError, RecursionError, StopIteration, NotJoined, CancelledError),
    *(SystemExit, KeyboardInterrupt, GeneratorExit, asyncio.CancelledError, BaseException),
)
STEPS = ("prepare", "run", "callback", "thread start")


class Faults:
    """Makes the armed step raise, before its work or after it."""

    def __init__(self, seed):
        self.chance, self.step, self.held = random.Random(seed), None, weakref.WeakSet()
        self.raised, self.lock = set(), threading.Lock()

    def maybe_raise(self, step):
        with self.lock:
            if step != self.step or (step in self.raised and self.chance.random() > 0.25):
                return
            kind = self.chance.choice(KINDS)
            self.raised.add(step)
            self.held.add(activations := threading.Event())  # as a model's locals would be
        error = kind("injected")
        error.activations = activations
        raise error

    def around(self, step, function):
        def call(*args, **kwargs):
            self.maybe_raise(step)
            result = function(*args, **kwargs)
            self.maybe_raise(step)
            return result

        return call


def is_injected(error):
    return "injected" in repr(error) + repr(error.__cause__)


def through(way, pool, item, faults):
    async def awaiting():
        try:
            return [await pool.acall(item)]
        except BaseException as error:  # asyncio treats some kinds as its own
            assert is_injected(error)
            return []

    if way == "acall":
        return asyncio.run(awaiting())
    if way == "future":
        future = pool.submit(item)
        future.add_done_callback(lambda _: faults.maybe_raise("callback"))
        return [future.result()]
    return [pool(item)] if way == "call" else list(pool.map([item] * 3))


@back_ends
@pytest.mark.timeout(300)
def test_nothing_hangs_or_leaks(backend, scale, monkeypatch):
    served, faults, before = backend(), Faults(0), set(threading.enumerate())
    for name in ("threadctx", "concurrent.futures"):  # their records keep errors
        monkeypatch.setattr(logging.getLogger(name), "disabled", True)
    kind = type(served.make()._backend)
    for step in STEPS[1:2]:
        monkeypatch.setattr(kind, step, faults.around(step, getattr(kind, step)))
    start = threading.Thread.start
    start_or_fail = faults.around("thread start", start)

    def ask(pool, seed):
        chance = random.Random(seed)
        for _ in range(8):
            x = ids(chance.randrange(100), 1, chance.randint(2, 3))
            try:
                way = chance.choice(["call", "future", "map", "acall"])
                answers = through(way, pool, served.take(x), faults)
            except BaseException as error:
                assert is_injected(error), repr(error)
            else:
                for answer in answers:
                    check(answer, x)

    with ThreadPoolExecutor(6) as callers:
        barrier = threading.Barrier(6)
        list(callers.map(lambda _: barrier.wait(60), range(6)))  # so that they have all started
        for number, step in enumerate(STEPS * 2 * scale):
            with served.make(3, max_batch_size=4) as pool, contextlib.ExitStack() as armed:
                pool._prepare = faults.around("prepare", pool._prepare)
                with held(pool):
                    armed.enter_context(mock.patch.object(threading.Thread, "start", start_or_fail))
                    faults.step = step
                    asking = [callers.submit(ask, pool, 6 * number + n) for n in range(6)]
                    wait_until(lambda pool=pool, asking=asking: pool.stats()["waiting"] >= 3)
                for future in asking:
                    future.result(120)
                faults.step = None
                with held(pool):  # which needs every replica back
                    assert pool.stats()["waiting"] == 0
                check(pool.submit(served.take(ids(0))).result(60), ids(0))
            with pytest.raises(ThreadCtxError, match="closed"):
                pool(served.take(ids(0)))
    assert faults.raised >= {"prepare", "run", "callback", "thread start"}
    wait_until(lambda: set(threading.enumerate()) <= before, 20)
    gc.collect()
    assert list(faults.held) == []
