import asyncio
import os
import pickle
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cuda, on_thread, python, wait_until
from support.claimants import Claimants, claims

import threadctx
from threadctx import ScopeError, borrow_gpu, claim_gpu, devices
from threadctx._gpus import borrowing, waiting
from threadctx.adapters import Adapter, register
from threadctx.driver import get_device


class Occupancy:
    def __init__(self):
        self.inside, self.most, self.seen = [], 0, Counter()

    def enter(self):
        self.inside.append(gpu := get_device())
        self.most = max(self.most, self.inside.count(gpu))
        self.seen[gpu] += 1
        return gpu

    def leave(self, gpu):
        assert get_device() == gpu
        self.inside.remove(gpu)


@pytest.mark.any_gpus
@pytest.mark.parametrize("per_gpu", [1, 2])
def test_a_sweep_on_threads(per_gpu):
    seats = Occupancy()

    @borrow_gpu(per_gpu=per_gpu)
    def trial(number):
        gpu = seats.enter()
        time.sleep(0.03)
        seats.leave(gpu)
        return 1 / (number % 5)

    with ThreadPoolExecutor(12) as pool:
        errors = [future.exception() for future in [pool.submit(trial, n) for n in range(40)]]
    assert Counter(map(type, errors)) == {type(None): 32, ZeroDivisionError: 8}
    assert (seats.most, sorted(seats.seen), claims(), len(devices())) == (per_gpu, [0, 1, 2], {}, 3)


@pytest.mark.loops
@pytest.mark.simulated_gpus(2)
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_tasks_wait_without_blocking_and_may_be_cancelled(backend):
    import anyio

    seats = Occupancy()

    @borrow_gpu()
    async def trial(seconds):
        gpu = seats.enter()
        try:
            await anyio.sleep(seconds)
        finally:
            seats.leave(gpu)

    async def cancelled(after):
        with anyio.move_on_after(after):
            await trial(600)

    async def main():
        async with anyio.create_task_group() as group:
            for number in range(40):
                group.start_soon(trial, 0.005)
                group.start_soon(cancelled, number / 500)
        async with anyio.create_task_group() as group:
            for _ in range(2):
                group.start_soon(trial, 600)
            while len(seats.inside) < 2:
                await anyio.sleep(0.01)
            holders = threadctx.report()["claims"]
            assert [(each["pid"], each["in_other_container"]) for each in holders] == [
                (os.getpid(), False)
            ] * 2
            with pytest.raises(ScopeError, match="async with borrow_gpu"), borrow_gpu():
                pass
            with pytest.raises(ScopeError, match="async with borrow_gpu"):
                borrow_gpu()(int)()
            group.cancel_scope.cancel()

    anyio.run(main, backend=backend)
    wait_until(lambda: not claims(), 5)
    assert (seats.most, sum(seats.seen.values()) >= 42, cuda.stack()) == (1, True, [])


@pytest.mark.simulated_gpus(2)
def test_a_nested_borrow_keeps_its_gpu():
    async def child():
        async with borrow_gpu(timeout=0) as gpu:
            return gpu.device

    async def main():
        async with borrow_gpu([1, 0]):
            return await asyncio.gather(child(), asyncio.to_thread(borrow_gpu()(get_device)))

    assert asyncio.run(main()) == [1, 1]
    with borrow_gpu(1) as outer, borrow_gpu(timeout=0) as inner:
        assert (outer.device, inner.device, len(threadctx.report()["claims"])) == (1, 1, 1)
        assert (borrow_gpu(0)(get_device)(), on_thread(borrow_gpu()(get_device))) == (0, 0)
    assert claims() == {}


@pytest.mark.simulated_gpus(2)
def test_it_counts_with_other_processes_but_not_with_its_own_claim():
    inside = "import threadctx; threadctx.borrow_gpu(timeout=0)(print)()"
    python("-m", "threadctx", "claim", "--", sys.executable, "-c", inside)
    with Claimants() as others:
        others.start(devices=0)
        others.wait_for(1)
        claim_gpu(per_gpu=1)
        with pickle.loads(pickle.dumps(borrow_gpu(timeout=0))):
            with pytest.raises(TimeoutError, match=f"held by process {os.getpid()}"):
                on_thread(borrow_gpu(timeout=0)(int))


@pytest.mark.simulated_gpus(2)
def test_the_last_borrower_of_a_gpu_frees_its_caches():
    freed, entered, go = [], threading.Event(), threading.Event()

    class Caching(Adapter):
        def free_cache(self):
            freed.append(get_device())

    register("json", Caching)
    other = threading.Thread(target=borrow_gpu(1, per_gpu=2)(lambda: (entered.set(), go.wait())))
    other.start()
    entered.wait()
    borrow_gpu(1, per_gpu=2)(int)(), borrow_gpu(0)(int)()
    go.set(), other.join()
    assert freed == [0, 1]


@pytest.mark.real_gpu
def test_pytorchs_and_cupys_caches_are_given_back():
    import cupy
    import torch

    @borrow_gpu()
    def trial():
        return torch.ones(1 << 24, device="cuda").sum().item() + cupy.ones(1 << 24).sum().item()

    assert trial() == 1 << 25
    assert (torch.cuda.memory_reserved(), cupy.get_default_memory_pool().total_bytes()) == (0, 0)


def test_misuse():
    with pytest.raises(TypeError, match="parentheses"):
        borrow_gpu(lambda: 0)
    with pytest.raises(TypeError, match="around the loop"):
        borrow_gpu()(lambda: (yield))
    with pytest.raises(ValueError, match="1 or more"):
        borrow_gpu(per_gpu=0)
    assert borrow_gpu("cpu")(get_device)() is None


@pytest.fixture
def no_polling(monkeypatch):
    """A waiter goes on only if it is woken. The list has those that have slept."""
    asleep, pause = [], waiting.Waiter.pause
    monkeypatch.setattr(waiting, "_PERIOD_SECONDS", 3600)
    monkeypatch.setattr(waiting.Waiter, "pause", lambda me: (pause(me), asleep.append(me), 3600)[2])
    return asleep


@pytest.mark.simulated_gpus(1)
def test_threads_are_served_in_order_and_at_once(no_polling):
    order = []

    @borrow_gpu()
    def work(name):
        order.append(name)

    with ThreadPoolExecutor(6) as pool:
        with borrow_gpu():
            for name in range(6):
                pool.submit(work, name)
                wait_until(lambda name=name: len(set(no_polling)) > name)
        work("again")
    assert (order, borrowing._line) == ([*range(6), "again"], [])


@pytest.mark.loops
@pytest.mark.simulated_gpus(1)
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_so_are_tasks_even_if_one_gives_up(no_polling, backend):
    import anyio

    order, scopes = [], {}

    async def work(name):
        with anyio.CancelScope() as scopes[name]:
            async with borrow_gpu():
                order.append(name)

    async def main():
        holder = borrow_gpu()
        async with anyio.create_task_group() as group:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(holder.__enter__).result()
                for name in range(5):
                    group.start_soon(work, name)
                    while len(set(no_polling)) <= name:
                        await anyio.sleep(0.001)
                scopes[0].cancel()
                thread.submit(holder.__exit__, None, None, None).result()

    anyio.run(main, backend=backend)
    assert order == [1, 2, 3, 4]


@pytest.mark.simulated_gpus(1)
def test_a_loop_does_not_pass_a_waiter_in_another_process(tmp_path):
    source = f"import threadctx\nwith threadctx.borrow_gpu(): open({str(tmp_path / 'ran')!r}, 'w')"
    with ThreadPoolExecutor(1) as pool:
        with borrow_gpu():
            other = pool.submit(python, "-c", source)
            probe = waiting.Waiter(devices(), waiting.Terms(1), bool, ticket=waiting.RANGE)
            wait_until(lambda: probe._has_earlier_borrower(devices()[0]))
            probe.close()
            assert on_thread(borrow_gpu(per_gpu=2, timeout=0)(get_device)) == 0
        with borrow_gpu():
            assert (tmp_path / "ran").exists()
        other.result()


@pytest.mark.simulated_gpus(2)
def test_a_step_that_starts_after_its_task_was_cancelled_leaves_held_gpus_alone(monkeypatch):
    tried = []
    with borrow_gpu(0), borrow_gpu(1):
        monkeypatch.setattr(borrowing, "gives_context_here", lambda gpu: not tried.append(gpu))
        borrower = borrowing._Borrower("all", waiting.Terms(1))
        borrower.step()
        borrower.close()
        borrower.step()
    assert (tried, claims()) == ([], {})
