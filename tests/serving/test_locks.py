"""The waiting that pools are built on, with plain objects for variables."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import on_thread

from threadctx import ThreadCtxError
from threadctx._libraries.theano.locking import AccessLock
from threadctx._serving.locks import AccessSet, ChangeTracker, Update, call_with_access

pytestmark = pytest.mark.timeout(120)
A, B = [0], [0]


def update(*variables):
    return Update(AccessSet(changes=variables, for_pool=True, overwrites=True))


@pytest.fixture
def threads():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        yield pool
    sys.setswitchinterval(interval)


def test_readers_overlap_each_other_and_unrelated_writers(threads):
    together = threading.Barrier(3, timeout=30)
    claims = [AccessSet([A]), AccessSet([A]), AccessSet(changes=[B])]
    assert sorted(threads.map(lambda access: call_with_access(access, together.wait), claims)) == [
        0,
        1,
        2,
    ]


def test_an_exclusive_set_has_one_thread_at_a_time_and_keeps_no_other_reader_out(threads):
    one, other = (AccessSet([A], exclusive=True) for _ in range(2))
    inside, together = [], threading.Barrier(2, timeout=30)

    def work():
        inside.append(None)
        time.sleep(0)
        return call_with_access(one, len, inside), inside.pop()

    assert set(threads.map(lambda _: call_with_access(one, work), range(2000))) == {(1, None)}
    arrivals = threads.map(lambda each: call_with_access(each, together.wait), (one, other))
    assert set(arrivals) == {0, 1}


def test_writers_exclude_everyone(threads):
    def write():
        A[0] += 1
        time.sleep(0)
        B[0] += 1

    def work(number):
        if number % 4:
            return call_with_access(AccessSet([B, A]), lambda: A[0] - (time.sleep(0) or B[0]))
        return call_with_access(AccessSet(changes=[A, B]), write) or 0

    assert set(threads.map(work, range(4000))) == {0}


def test_a_writer_is_not_starved_by_slow_readers(threads):
    stop = threading.Event()

    def read(delay):
        time.sleep(delay)
        while not stop.is_set():
            call_with_access(AccessSet([A]), time.sleep, 0.15)

    readers = threads.map(read, (0, 0.05, 0.1))
    time.sleep(0.2)
    call_with_access(AccessSet(changes=[A]), stop.set)
    assert len(list(readers)) == 3


def test_a_reader_may_wait_for_another_behind_a_waiting_writer(threads):
    def read_with_help():
        writer = threads.submit(call_with_access, AccessSet(changes=[A]), int)
        time.sleep(0.01)
        return writer, on_thread(call_with_access, AccessSet([A]), writer.done)

    writer, had_written = call_with_access(AccessSet([A]), read_with_help)
    assert (had_written, writer.result()) == (False, 0)


def test_opposite_orders_refuse_one_side_and_finish_the_other(threads):
    together, lock = threading.Barrier(2, timeout=30), AccessLock()

    def nest(outer, inner):
        with outer:
            together.wait()
            with inner:
                pass

    for one, other in ((lambda: update(A), lambda: update(B)), (lambda: update(A), lambda: lock)):
        sides = [threads.submit(nest, one(), other()), threads.submit(nest, other(), one())]
        (error,) = filter(None, [side.exception() for side in sides])
        assert isinstance(error, ThreadCtxError)
        assert "one order" in str(error)


def test_an_update_ends_when_it_is_dropped():
    block = update(A)
    block.__enter__()
    del block
    gc.collect()
    assert on_thread(call_with_access, AccessSet([A], for_pool=True), int) == 0


def test_the_lock_can_give_up():
    lock = AccessLock()
    with lock, lock:
        assert [on_thread(lock.acquire, False), on_thread(lock.acquire, True, 0.02)] == [False] * 2
        with pytest.raises(RuntimeError, match="un-acquired"):
            on_thread(lock.release)
    assert on_thread(lambda: (lock.acquire(False), lock.release())) == (True, None)


def test_changes_are_noted_once():
    changes, seen = ChangeTracker([A, B]), []
    call_with_access(AccessSet([A], [B, []]), int)
    for _ in range(2):
        changes.catch_up(seen.append)
    changes.close()
    assert ([id(each) for each in seen], changes.any) == ([id(B)], False)
