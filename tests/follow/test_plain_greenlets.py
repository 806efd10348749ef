"""Greenlets with no hub: a blocking API over an event loop, SQLAlchemy's, and a generator's."""

import asyncio

import pytest
from support import cuda

from threadctx import gpu_context
from threadctx.driver import get_device

pytestmark = [pytest.mark.simulated_gpus(3), pytest.mark.gevent]


@pytest.mark.parametrize("is_started_first", [False, True])
def test_a_blocking_api_over_a_loop_in_another_greenlet(is_started_first):
    import greenlet

    loop, caller = asyncio.new_event_loop(), greenlet.getcurrent()
    runner = greenlet.greenlet(loop.run_forever)

    def blocking(coroutine):
        task = loop.create_task(coroutine)
        task.add_done_callback(lambda _: caller.switch())
        runner.switch()
        return task.result()

    async def where(gpu="cpu"):
        with gpu_context(gpu):
            await asyncio.sleep(0)
            return get_device()

    if is_started_first:
        assert blocking(where()) is None
    with gpu_context(0):
        assert (blocking(where()), get_device()) == (0, 0)
        with gpu_context(2):
            assert (blocking(where()), blocking(where(1)), get_device()) == (2, 1, 2)
        assert (blocking(where()), get_device()) == (0, 0)
    assert (blocking(where()), cuda.stack()) == (None, [])
    loop.stop()
    runner.switch()
    loop.close()


def test_a_child_runs_in_its_parents_scope_and_keeps_its_own():
    from greenlet import getcurrent, greenlet

    def steps(gpu):
        back = getcurrent().parent.switch
        back(get_device())
        with gpu_context(gpu):
            back(get_device())
            back(get_device())
        return get_device()

    one, two = greenlet(steps), greenlet(steps)
    with gpu_context(0):
        assert [one.switch(1), two.switch(2), one.switch(), two.switch()] == [0, 0, 1, 2]
        assert get_device() == 0
    assert [two.switch(), one.switch(), two.switch(), cuda.stack()] == [2, 1, None, []]
    assert gpu_context(2)(one.switch)() == 2


def test_sqlalchemys_asyncio_layer():
    from sqlalchemy import text
    from sqlalchemy.ext.asyncio import create_async_engine

    def query(connection, gpu):
        seen = [get_device()]
        with gpu_context(gpu):
            seen += [connection.execute(text("select 7")).scalar(), get_device()]
        return [*seen, connection.execute(text("select 8")).scalar(), get_device()]

    async def request(outer, inner):
        engine = create_async_engine("sqlite+aiosqlite://")
        with gpu_context(outer):
            async with engine.connect() as connection:
                seen = await connection.run_sync(query, inner)
        await engine.dispose()
        return [*seen, get_device()]

    async def main():
        return await asyncio.gather(request(0, 1), request(2, 0))

    assert asyncio.run(main()) == [[0, 7, 1, 8, 0, None], [2, 7, 0, 8, 2, None]]
