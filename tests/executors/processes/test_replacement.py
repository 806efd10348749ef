"""What a replacement worker knows, and what a dead one or a callback leaves behind."""

import gc
import multiprocessing
import os
import sys
import threading
import weakref
from concurrent.futures import wait
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from support.tasks import remember

from threadctx import GpuProcessPoolExecutor
from threadctx._executors import broadcasts

pytestmark = pytest.mark.simulated_gpus(1)


def kill_a_worker(pool):
    assert isinstance(pool.submit(os._exit, 1).exception(), BrokenProcessPool)


def test_a_new_worker_repeats_the_broadcasts_that_succeeded():
    with GpuProcessPoolExecutor(2) as pool:
        given = ["a"]
        for call in [
            (remember, given),
            (int, "x"),
            (remember, "b"),
            (os._exit, 1),
            (remember, "b"),
        ]:
            wait(pool.broadcast(*call))
        given.clear()
        kill_a_worker(pool)
        assert [each.result() for each in pool.broadcast(remember)] == [[["a"], "b", "b"]] * 2


def test_a_handle_is_sent_anew_to_each_worker():
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, GpuProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        pool.broadcast(type(theirs).send, theirs, "hello")
        assert [pool.submit(abs, -1).result() for _ in range(2)] == [1, 1]
        assert ([ours.recv() for _ in range(3)], ours.poll()) == (["hello"] * 3, False)


def test_a_worker_that_cannot_catch_up_serves_nothing(tmp_path):
    (weights := tmp_path / "weights").write_text("1")
    with GpuProcessPoolExecutor(1) as pool:
        wait(pool.broadcast(Path.read_text, weights))
        weights.unlink()
        kill_a_worker(pool)
        with pytest.raises(BrokenProcessPool, match=r"earlier broadcast.*FileNotFoundError"):
            pool.submit(int).result()


def test_what_is_kept_has_a_bound(monkeypatch):
    monkeypatch.setattr(broadcasts, "MAX_BYTES", 1 << 20)
    with GpuProcessPoolExecutor(1) as pool:
        for _ in range(20):
            pool.broadcast(len, bytes(200_000))
        kill_a_worker(pool)
        assert [pool.broadcast(len, bytes(n + 200_001))[0].result() for n in range(5)]
        assert pool.submit(abs, -1).result() == 1
        kill_a_worker(pool)
        with pytest.raises(BrokenProcessPool, match="outgrown"):
            pool.submit(int).result()


def test_no_callback_stops_the_pool(tmp_path):
    answers, done = [], threading.Event()
    os.mkfifo(gate := tmp_path / "gate")
    with GpuProcessPoolExecutor(1) as pool:
        first = pool.submit(Path.read_text, gate)
        first.add_done_callback(lambda _: sys.exit())
        first.add_done_callback(lambda _: answers.append(pool.submit(abs, -1).result(60)))
        first.add_done_callback(lambda _: done.set())
        gate.write_text("")
        assert (done.wait(120), answers) == (True, [1])


def test_a_dead_worker_keeps_no_descriptors():
    def descriptors():
        pool.submit(int).result()
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    with GpuProcessPoolExecutor(1) as pool:
        before, kept = descriptors(), [pool.submit(os._exit, 3) for _ in range(3)]
        assert (descriptors(), all(each.exception() for each in kept)) == (before, True)


def test_a_failed_tasks_arguments_are_freed_with_no_collection():
    gc.disable()
    with GpuProcessPoolExecutor(1) as pool:
        held = weakref.ref(argument := {1})
        assert type(pool.submit(abs, argument).exception()) is TypeError
        del argument
    assert held() is None
