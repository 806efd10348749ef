"""Random mixes of features give the same answers with private streams as without."""

import contextlib
import queue
import random
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pytest
from support import arrays, on_thread
from support.arrays import LIBRARIES, overwrite_freed_memory, plus_one

from threadctx import GpuThreadPoolExecutor, gpu_context, inherit, load_once

pytestmark = pytest.mark.real_gpu

WAYS_IN = ("argument", "list", "queue", "initializer", "load_once", "reload")
HELPERS = ("none", "thread", "standard pool", "plain pool", "private pool", "queue", "simple queue")
WAYS_OUT = ("result", "closure", "queue", "global", "callback")


@contextlib.contextmanager
def overwriting_afterwards(pool):
    """Each worker's next task reuses its freed memory, as soon as the block ends."""
    gate = threading.Event()
    later = pool.submit(lambda: (gate.wait(60), overwrite_freed_memory()))
    try:
        yield
    finally:
        gate.set()
        later.result(120)


class Program:
    """Passes an array through tasks. Each step adds one, and drops its input at once."""

    def __init__(self, private, closing):
        self.new_pool = partial(GpuThreadPoolExecutor, devices=[0], private_streams=private)
        self.pools = {
            "tasks": self.new_pool(1),
            "loading": self.new_pool(1),
            "private pool": self.new_pool(1),
            "plain pool": GpuThreadPoolExecutor(1),
            "standard pool": ThreadPoolExecutor(1),
        }
        for pool in self.pools.values():
            closing.enter_context(pool).submit(arrays.warm_up).result()
        self.closing, self.background = closing, []

    def way_in(self, way, step, box):
        """The pool, and a function that gives its task the array, plus one."""
        pool = self.pools["tasks"]
        if way == "argument":
            return pool, partial(step, box.pop())
        if way == "list":
            return pool, lambda: step(box.pop())
        if way == "queue":
            (inbox := queue.Queue()).put(box.pop())
            return pool, lambda: step(inbox.get())
        if way == "initializer":
            pool = self.new_pool(1, initializer=lambda: box.append(step(box.pop())))
            return self.closing.enter_context(pool), box.pop
        is_loading, is_first = threading.Event(), iter([way == "reload"])

        @load_once
        def weights():
            if next(is_first, False):
                return arrays.full("torch", -1)
            made = step(box.pop())
            is_loading.set()
            return made

        if way == "reload":
            weights()
        is_swapped = threading.Event()
        load = weights if way == "load_once" else weights.reload
        self.background.append(self.pools["loading"].submit(lambda: (load(), is_swapped.set())))
        ready = is_loading if way == "load_once" else is_swapped
        return pool, lambda: ready.wait(60) and weights()

    def prepare_helper(self, way, step):
        """A function with which a task has `step` done elsewhere, and then does it itself."""
        if way == "none":
            return lambda array: step(step(array))
        if way == "thread":
            return lambda array: step(on_thread(step, array))
        if way.endswith("pool"):
            return partial(self.through_pool, self.pools[way], step)
        there, back = (queue.Queue() if way == "queue" else queue.SimpleQueue() for _ in range(2))
        is_read = threading.Event()

        def peer():
            back.put(step(there.get(timeout=60)))
            is_read.wait(60)
            overwrite_freed_memory()

        def exchange(array):
            there.put(array)
            result = step(back.get(timeout=60))
            is_read.set()
            return result

        self.background.append(self.pools["private pool"].submit(peer))
        return exchange

    def through_pool(self, pool, step, array):
        box = []
        made = pool.submit(lambda: box.append(step(array)))
        with overwriting_afterwards(pool):
            made.result()
            return step(box.pop())

    def hop(self, box, ways, libraries):
        way_in, helper, way_out = ways
        first, second, last = (partial(plus_one, library) for library in libraries)
        pool, take = self.way_in(way_in, first, box)
        with_help = self.prepare_helper(helper, second)
        outbox, named, is_queued = queue.SimpleQueue(), {}, threading.Event()
        send = {
            "closure": lambda array: lambda: array,
            "queue": outbox.put,
            "global": partial(named.__setitem__, "array"),
        }.get(way_out, lambda array: array)

        errors, called_back = [], Future()

        def task():
            try:
                return send(with_help(take()))
            except BaseException as error:
                errors.append(error)
                raise
            finally:
                is_queued.set()

        def call_back(done):
            try:
                called_back.set_result(outbox.put(done.result()))
            except BaseException as error:
                called_back.set_exception(error)

        futures = [pool.submit(task)]
        if way_out == "callback":
            futures.pop().add_done_callback(call_back)
            self.background.append(called_back)
        receive = {
            "result": lambda: futures.pop().result(),
            "closure": lambda: futures.pop().result()(),
            "global": lambda: named.pop("array"),
        }.get(way_out, partial(outbox.get, timeout=60))
        with overwriting_afterwards(pool):
            try:
                assert (is_queued.wait(60), errors) == (True, [])
                if way_in == "list":
                    overwrite_freed_memory()
                box.append(last(receive()))
            except BaseException:
                self.check(future for future in self.background if future.done())
                raise
        self.check([*futures, *self.background])
        self.background.clear()

    def check(self, futures):
        """An error in one would otherwise show only as a long wait for its array."""
        for future in futures:
            future.result(120)


def answers(hops, private):
    with gpu_context(0), inherit(), contextlib.ExitStack() as closing:
        arrays.warm_up()
        program, found = Program(private, closing), []
        for number, (ways, libraries) in enumerate(hops):
            box = [plus_one(libraries[-1], arrays.full("torch", 10 * number))]
            program.hop(box, ways, libraries)
            found.append((*ways, *libraries, arrays.read(box.pop()) - 10 * number))
        return found


@pytest.mark.parametrize("seed", range(3))
def test_private_streams_change_no_answer(seed, scale):
    choose = random.Random(seed).choice
    hops = [
        ((choose(WAYS_IN), choose(HELPERS), choose(WAYS_OUT)), [choose(LIBRARIES) for _ in "123"])
        for _ in range(80 * scale)
    ]
    plain = answers(hops, private=False)
    assert {row[-1] for row in plain} == {5}
    assert [row for row in answers(hops, private=True) if row not in plain] == []
