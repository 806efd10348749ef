import asyncio
import contextlib
import functools
import gc
import inspect
import sys
import types

import pytest
from support import cuda, on_thread

from threadctx import (
    DeviceError,
    DriverError,
    StackRepairedWarning,
    capture,
    gpu_context,
)
from threadctx.driver import get_device

pytestmark = [pytest.mark.simulated_gpus(3), pytest.mark.no_leaked_context]


def test_functions_and_methods():
    class Model:
        @gpu_context(1)
        def method(self, binding, *, function=2):
            """Its text."""
            return get_device(), binding, function

        @gpu_context(2)
        @staticmethod
        def static():
            return get_device()

    assert on_thread(lambda: Model().method(binding=5, function=6)) == (1, 5, 6)
    assert (Model().static(), Model.method.__doc__) == (2, "Its text.")
    assert list(inspect.signature(Model.method).parameters) == ["self", "binding", "function"]
    with pytest.raises(TypeError, match="with binding"):
        gpu_context(0)(3)


def test_interleaved_tasks_each_see_their_own_gpu():
    async def watch():
        seen = set()
        for _ in range(20):
            seen.add(get_device())
            await asyncio.sleep(0)
        return seen

    class Handler:
        async def __call__(self):
            return await watch()

    async def main():
        bodies = [watch, functools.partial(watch), Handler(), lambda: watch()]
        bound = [gpu_context(n % 3)(body)() for n, body in enumerate(bodies)]
        return await asyncio.gather(*bound, watch())

    assert inspect.iscoroutinefunction(gpu_context(0)(watch))
    assert asyncio.run(main()) == [{0}, {1}, {2}, {0}, {None}]


def test_a_cancelled_task_cleans_up_bound():
    seen = []

    @gpu_context(1)
    async def wait():
        try:
            await asyncio.Event().wait()
        finally:
            seen.append(get_device())

    async def main():
        task = asyncio.ensure_future(wait())
        await asyncio.sleep(0)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert seen == [1]


def test_a_with_block_inside_a_decorated_coroutine_pauses_with_it():
    @gpu_context(0)
    async def work(device):
        with gpu_context(device):
            await asyncio.sleep(0)
            inside = get_device()
        await asyncio.sleep(0)
        return inside, get_device()

    async def main():
        return await asyncio.gather(work(1), work(2))

    assert asyncio.run(main()) == [(1, 0), (2, 0)]


@pytest.mark.parametrize("same_binding", [False, True])
def test_a_plain_with_across_await(same_binding):
    first = gpu_context(1)
    second = first if same_binding else gpu_context(2)

    async def hold(binding, pauses):
        with binding:
            for _ in range(pauses):
                await asyncio.sleep(0)
            return get_device()

    async def main():
        return await asyncio.gather(hold(first, 1), hold(second, 2), return_exceptions=True)

    assert (asyncio.run(main()), cuda.stack()) == ([1, second.device], [])


def test_leaving_out_of_order_does_not_hide_an_exception():
    def hold(device):
        with gpu_context(device):
            yield

    first, second = hold(1), hold(2)
    next(first), next(second)
    with pytest.warns(StackRepairedWarning, match="decorator"), pytest.raises(ZeroDivisionError):
        first.throw(ZeroDivisionError())
    second.close()


def test_generators():
    seen = []

    @gpu_context(1)
    def echo():
        try:
            received = yield get_device()
            try:
                yield received, get_device()
            except KeyError:
                yield "caught", get_device()
            return "done"
        finally:
            seen.append(get_device())

    assert inspect.isgeneratorfunction(echo)
    generator = echo()
    assert (next(generator), get_device()) == (1, None)
    assert on_thread(generator.send, "x") == ("x", 1)
    assert generator.throw(KeyError()) == ("caught", 1)
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    unfinished = echo()
    next(unfinished)
    unfinished.close()
    assert seen == [1, 1]


def test_async_generators():
    closed_on = []

    @gpu_context(2)
    async def stream():
        try:
            with gpu_context(1):
                received = yield get_device()
                await asyncio.sleep(0)
                yield received, get_device()
            try:
                yield get_device()
            except KeyError:
                yield "caught"
        finally:
            await asyncio.sleep(0)
            closed_on.append(get_device())

    async def main():
        items = stream()
        assert (await items.asend(None), get_device()) == (1, None)
        assert await items.asend("x") == ("x", 1)
        assert await items.asend(None) == 2
        assert await items.athrow(KeyError()) == "caught"
        assert [item async for item in items] == []
        left_for_the_loop = stream()
        await left_for_the_loop.asend(None)
        return left_for_the_loop

    assert inspect.isasyncgenfunction(stream)
    asyncio.run(main())
    assert closed_on == [2, 2]


def test_a_coroutine_whose_gpu_cannot_be_had():
    with pytest.raises(DeviceError):
        asyncio.run(gpu_context(7)(asyncio.sleep)(0))
    gc.collect()  # "never awaited" would fail the test


def hidden(function):
    return functools.wraps(function)(lambda *args: function(*args))


def test_whatever_runs_later_behind_another_decorator():
    seen = []

    def steps():
        try:
            yield get_device()
        finally:
            seen.append(get_device())

    async def async_steps():
        for item in steps():
            await asyncio.sleep(0)
            yield item

    def primed():
        def echo():
            yield (yield), get_device()

        next(generator := echo())
        return generator

    @types.coroutine
    def old_style():
        yield
        return get_device()

    async def main():
        assert [item async for item in on_1(hidden(async_steps))()] == [1]
        async with on_1(contextlib.asynccontextmanager(async_steps))() as made_on:
            assert (made_on, get_device()) == (1, 0)
        assert await on_1(old_style)() == await on_1(hidden(old_style))() == 1

    on_1 = gpu_context(1)
    resource = on_1(contextlib.contextmanager(steps))
    with gpu_context(0):
        generator = on_1(hidden(steps))()
        assert (inspect.isgenerator(generator), generator.__name__) == (True, "steps")
        assert list(generator) == list(on_1(lambda: (get_device() for _ in "x"))()) == [1]
        assert on_1(primed)().send("x") == ("x", 1)
        with pytest.raises(KeyError), resource() as made_on:
            assert (made_on, get_device()) == (1, 0)
            raise KeyError
        assert resource()(get_device)() == 0
        asyncio.run(main())
    assert seen == [1] * 5


def test_a_generator_that_others_hold_is_bound_but_left_open():
    async def async_rows():
        while True:
            yield get_device()

    async def main():
        rows = async_rows()
        for gpu in (1, 2):
            assert await gpu_context(gpu)(lambda: rows)().__anext__() == gpu
            await asyncio.sleep(0), await asyncio.sleep(0)

    rows = (get_device() for _ in range(9))
    assert [next(gpu_context(gpu)(lambda: rows)()) for gpu in (1, 2)] == [1, 2]
    asyncio.run(main())


def test_clean_up_by_the_cycle_collector():
    seen = []

    def helper():
        try:
            yield
        finally:
            seen.append(get_device())

    class Pause:
        def __await__(self):
            return helper()

    class Loader:
        @gpu_context(1)
        def delegating(self, older):
            yield from older

        @gpu_context(1)
        @hidden
        def nested(self, older):
            yield from gpu_context(1)(helper)()

        @gpu_context(1)
        async def waiting(self, older):
            await Pause()

    with gpu_context(0):
        for number in range(90):
            older, loader = helper(), Loader()
            gc.collect(number % 2)  # generations decide the order of finalisers
            method = (loader.delegating, loader.nested, loader.waiting)[number % 3]
            loader.body = method(older)
            gc.collect(0)
            loader.body.send(None)
            del older, loader, method
        gc.collect()
    assert seen == [1] * 90


def test_a_class_is_refused():
    with pytest.raises(TypeError, match=r"not the class Model\. Decorate its methods"):
        gpu_context(1)(type("Model", (), {}))
    assert gpu_context(1)(list)(get_device() for _ in "x") == [1]


def test_a_body_whose_context_is_destroyed_while_it_is_paused():
    cuda.push(context := cuda.private())
    generator = capture()(lambda: (cuda.current() for _ in range(2)))()
    cuda.pop()
    assert next(generator) == context
    cuda.destroy(context)
    with pytest.raises(DriverError, match="destroyed"):
        next(generator)


@pytest.mark.parametrize("finish", [list, lambda body: body.close()], ids=["end", "close"])
def test_an_error_that_a_caller_was_handling_does_not_stay_with_a_generator(finish):
    body = gpu_context("cpu")(lambda shared: shared)(shared := (n for n in range(2)))

    def consumer():
        next(body)
        yield finish(body)
        yield sys.exc_info()[1]

    steps = consumer()
    try:
        raise KeyError(shared)
    except KeyError:
        next(steps)
    assert next(steps) is None
