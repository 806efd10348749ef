"""A task or thread that cannot get its GPU fails alone, and can clean up."""

import asyncio
import contextlib
import gc
import multiprocessing.pool
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cuda, program
from support.followed import loops, run_on, watch

from threadctx import DriverError, GpuThreadPoolExecutor, capture, gpu_context, inherit
from threadctx.driver import get_device
from threadctx.integrations import asgi, wsgi
from threadctx.testing import inject_error

pytestmark = pytest.mark.simulated_gpus(3)


@loops
@pytest.mark.parametrize("how", ["block", "inherited", "decorated", "middleware"])
def test_the_error_is_raised_in_the_paused_task(loop, how):
    steps = []

    async def inner(woken):
        try:
            steps.append(("never", await woken.wait()))
        finally:
            await asyncio.sleep(0)
            steps.append("cleaned up")

    async def block(woken):
        with gpu_context(1):
            await inner(woken)

    def start(woken):
        if how == "inherited":
            with gpu_context(1):
                return asyncio.create_task(inner(woken))
        if how == "middleware":
            app = asgi.GpuMiddleware(lambda *_: inner(woken), 1)
            return asyncio.create_task(app({"type": "http"}, None, None))
        return asyncio.create_task((block if how == "block" else gpu_context(1)(inner))(woken))

    async def main():
        task = start(woken := asyncio.Event())
        await watch()
        with inject_error("cuCtxPushCurrent", 999), pytest.raises(DriverError, match="999"):
            await asyncio.gather(task, set_soon(woken))
        return await watch()

    async def set_soon(woken):
        woken.set()

    tracer = sys.gettrace()
    assert (run_on(loop, main()), steps, cuda.stack()) == ({None}, ["cleaned up"], [])
    assert sys.gettrace() is tracer


@loops
def test_a_task_whose_context_was_destroyed_does_not_go_on(loop):
    context, steps = cuda.private(1), []

    async def job(binding):
        try:
            with binding:
                await asyncio.sleep(0.01)
                steps.append("went on")
        finally:
            steps.append("cleaned up")

    async def main():
        cuda.push(context)
        task = asyncio.create_task(job(capture()))
        cuda.pop()
        await watch()
        cuda.destroy(context)
        with pytest.raises(DriverError, match="destroyed"):
            await task
        return await gpu_context(2)(watch)()

    assert (run_on(loop, main()), steps, cuda.stack()) == ({2}, ["cleaned up"], [])


def test_a_wsgi_body_is_closed_without_its_gpu():
    closed = []

    class Body(set):
        def close(self):
            closed.append(True)

    body = wsgi.GpuMiddleware(lambda *_: Body())({}, None)
    with inject_error("cuCtxPushCurrent", 999), pytest.raises(DriverError):
        body.close()
    assert closed == [True]


@pytest.mark.parametrize(
    "kind", [ThreadPoolExecutor, GpuThreadPoolExecutor, multiprocessing.pool.ThreadPool]
)
def test_a_worker_that_cannot_bind_hangs_no_one(kind):
    def call():
        if hasattr(pool, "submit"):
            return pool.submit(lambda: get_device()).result(30)
        return pool.apply_async(lambda: get_device()).get(30)

    with inherit(), gpu_context(1), contextlib.ExitStack() as stack:
        with inject_error("cuCtxPushCurrent", 999), contextlib.suppress(DriverError):
            pool = stack.enter_context(kind(1))
            assert call() == 1
        assert call() == 1


@loops
def test_no_finaliser_can_swallow_the_error(loop):
    finalised = []

    class Garbage:
        def __init__(self):
            self.cycle, self.ref = self, weakref.ref(self, lambda _: None)
            weakref.finalize(self, lambda: finalised.append("callback"))

        def __del__(self):
            finalised.append("del")

    async def request():
        running = asyncio.get_running_loop()
        with gpu_context(1):
            running.call_soon((answer := running.create_future()).set_result, None)
            with pytest.raises(DriverError), inject_error("cuCtxPushCurrent", 999, after=1):
                await answer

    gpu_context(0)(int)()
    gc.collect()
    gc.callbacks.append(litter := lambda phase, _: phase == "stop" and Garbage())
    gc.set_threshold(1, 1, 1 << 30)
    run_on(loop, request())
    gc.callbacks.remove(litter)
    is_free_threaded = not getattr(sys, "_is_gil_enabled", lambda: True)()  # it collects seldom
    assert is_free_threaded or set(finalised) == {"callback", "del"}


def test_a_finalisers_scope_spares_a_variable_that_is_being_set():
    source = """
        import asyncio, contextvars, gc
        from threadctx import gpu_context

        class Garbage:
            def __del__(self):
                with gpu_context(1):
                    pass

        async def main():
            variables = [contextvars.ContextVar(str(n)) for n in range(5)]
            for count in range(2000):
                garbage = Garbage()
                garbage.cycle = garbage
                del garbage
                gc.set_threshold(1 + count % 9, 1000, 1000)
                tokens = [each.set(count) for each in variables]
                assert [each.get() for each in variables] == [count] * 5
                [each.reset(token) for each, token in zip(variables, tokens)]

        gpu_context(1)(int)()
        asyncio.run(main())
        print("intact")
    """
    env = {**os.environ, "PYTHONMALLOC": "debug"}  # which overwrites what is freed
    assert program(source, env=env).stdout == "intact\n"
