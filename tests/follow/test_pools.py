"""Inheritance in other people's thread pools."""

import asyncio
import concurrent.futures
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from support import cuda, program, wait_until

import threadctx
from threadctx import StackRepairedWarning, driver, gpu_context, inherit, inherit_in_threads
from threadctx.driver import get_device
from threadctx.testing import simulated_env

SUBMITTERS = [1, 2, "cpu", 1, "cpu"]
EXPECTED = [1, 2, None, 1, None]


def where(*_):
    return get_device()


def from_each_submitter(submit):
    return [gpu_context(target)(submit)() for target in SUBMITTERS]


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_an_executors_work_runs_where_it_was_submitted():
    with ThreadPoolExecutor(1) as older:
        older.submit(driver.set_device, 1).result()
        with inherit_in_threads(), ThreadPoolExecutor(1) as pool:
            assert from_each_submitter(lambda: pool.submit(where).result()) == EXPECTED
            assert from_each_submitter(lambda: next(pool.map(where, [0]))) == EXPECTED
            assert gpu_context(2)(older.submit)(where).result() == 2
            assert older.submit(where).result() == 1  # its own choice, as without threadctx
            assert pool.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
            lazy = {"buffersize": 1} if sys.version_info >= (3, 14) else {}
            with gpu_context(1):
                results = pool.map(where, range(5), **lazy)
            assert gpu_context(2)(lambda: list(results))() == [1] * 5
            if sys.version_info >= (3, 14):
                with concurrent.futures.InterpreterPoolExecutor(1) as other, gpu_context(1):
                    assert other.submit(abs, -1).result() == 1


@pytest.mark.simulated_gpus(3)
def test_stopping_restores_ordinary_behaviour():
    with ThreadPoolExecutor(1) as pool:
        with inherit(), gpu_context(1):
            threads = ThreadPool(1)
            assert (pool.submit(where).result(), threads.apply(where)) == (1, 1)
        with gpu_context(2), threads:
            assert (pool.submit(cuda.stack).result(), threads.apply(cuda.stack)) == ([], [])
            pool.submit(gpu_context(0).__enter__).result()
            assert pool.submit(where).result() == 0


@pytest.mark.simulated_gpus(3)
def test_one_piece_of_work_does_not_affect_the_next():
    seen, gate = [], threading.Event()

    class Buffer:
        def __del__(self):
            seen.append(get_device())

    with inherit_in_threads(), ThreadPoolExecutor(1) as pool:
        with gpu_context(1):
            future = pool.submit(lambda _: gate.wait(60), Buffer())
            future.add_done_callback(lambda _: seen.append(get_device()))
            gate.set()
            pool.submit(driver.set_device, 2).result()
            assert isinstance(pool.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        assert (seen, pool.submit(cuda.stack).result()) == ([1, 1], [])
        for submitter in (1, "cpu"):
            with pytest.raises(StackRepairedWarning, match="still open"), gpu_context(submitter):
                pool.submit(gpu_context(2).__enter__).result()
            assert pool.submit(cuda.stack).result() == []


@pytest.mark.simulated_gpus(3)
def test_a_worker_that_bound_itself_keeps_its_binding():
    initializers = [threadctx.make_initializer(0), lambda: driver.set_device(0)]
    with inherit_in_threads():
        for initializer in initializers:
            for creator in (1, "cpu"):
                with gpu_context(creator):
                    pool, threads = (
                        ThreadPoolExecutor(1, "", initializer),
                        ThreadPool(1, initializer),
                    )
                    pool.submit(int)
                with pool, threads, gpu_context(2):
                    assert (pool.submit(where).result(), threads.apply(where)) == (0, 0)
        seen = []
        with ThreadPoolExecutor(1, initializer=lambda: seen.append(get_device())) as pool:
            assert from_each_submitter(lambda: pool.submit(where).result()) == EXPECTED
            assert seen == [1]
            with gpu_context(1):
                pool.submit(threadctx.bind_thread, 2).result()
                assert pool.submit(where).result() == 2
                pool.submit(threadctx.unbind_thread).result()
                assert pool.submit(where).result() == 1


@pytest.mark.simulated_gpus(3)
def test_every_way_into_a_multiprocessing_thread_pool():
    def inputs():
        yield get_device()

    def called_back(start, function):
        seen = []
        note = {
            name: lambda _: seen.append(get_device()) for name in ("callback", "error_callback")
        }
        start(function, [0], **note).wait()
        return wait_until(lambda: seen)[0]

    with inherit_in_threads(), gpu_context(0)(lambda: ThreadPool(2))() as pool:
        for submit in (
            lambda: pool.apply(func=where),
            lambda: pool.map(where, range(9))[-1],
            lambda: pool.starmap_async(where, [()]).get()[0],
            lambda: next(pool.imap(where, range(4), chunksize=2).__iter__()),
            lambda: next(pool.imap_unordered(where, [0])),
            lambda: next(pool.imap(lambda read_on: read_on, inputs())),
            lambda: called_back(pool.apply_async, where),
            lambda: called_back(pool.map_async, lambda zero: 1 / zero),
        ):
            assert from_each_submitter(submit) == EXPECTED
        with pytest.raises(TypeError, match="not iterable"):
            next(pool.imap(where, 5))


def test_libraries_are_reached_when_they_are_imported_and_not_before():
    source = """
        import sys, threadctx
        threadctx.inherit()
        print({"asyncio", "concurrent.futures", "multiprocessing"} & {*sys.modules})
        print(threadctx.cuda_initialized())
        import asyncio

        async def main():
            async with threadctx.gpu_context(1):
                task = asyncio.ensure_future(asyncio.to_thread(threadctx.driver.get_device))
            print(await task)

        asyncio.run(main())
    """
    assert program(source, env=simulated_env(2)).stdout.split() == ["set()", "False", "1"]


@pytest.mark.loops
@pytest.mark.simulated_gpus(3)
def test_anyios_threads():
    from anyio import from_thread, to_thread
    from anyio.to_thread import run_sync

    async def on_the_loop():
        return get_device()

    def rebound():
        driver.set_device(2)
        return there_and_back()

    def there_and_back():
        return {get_device(), from_thread.run(on_the_loop), from_thread.run_sync(get_device)}

    async def main():
        for target, expected in zip(SUBMITTERS, EXPECTED):
            async with gpu_context(target):
                assert await run_sync(where) == await to_thread.run_sync(where) == expected
                assert await to_thread.run_sync(there_and_back) == {expected}
        async with gpu_context(1):
            assert await to_thread.run_sync(rebound) == {2}

    with inherit_in_threads():
        assert asyncio.run(gpu_context(2)(to_thread.run_sync)(where)) == 2
    with inherit():
        asyncio.run(main())


@pytest.mark.loops
@pytest.mark.simulated_gpus(3)
def test_generators_that_anyios_threads_step_through():
    from anyio import to_thread

    seen = []

    def with_a_block():
        with gpu_context(2):
            yield get_device()
        yield get_device()

    def dropped(held):
        try:
            yield
        finally:
            held.pop()  # frees another whose turn may be yet to come
            seen.append(get_device())

    @gpu_context(1)
    async def request():
        steps = with_a_block()
        assert (await to_thread.run_sync(next, steps), get_device()) == (2, 2)
        assert (await to_thread.run_sync(next, steps), get_device()) == (1, 1)
        cycle = held = []
        for _ in range(20):
            holder, held = held, [cycle]
            holder.append(dropped(held))
            await to_thread.run_sync(next, holder[-1])
        alone = dropped([None])
        await to_thread.run_sync(next, alone)
        return [alone, cycle]

    with inherit():
        left = asyncio.run(request())
    with gpu_context(0):
        left.clear()
        wait_until(lambda: gc.collect() >= 0 and len(seen) == 21)
    assert seen == [1] * 21
