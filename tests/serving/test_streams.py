"""A replica that returns a generator is that caller's, on its GPU, until the stream ends."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until

from threadctx import ReplicaPool, ThreadCtxError
from threadctx._serving import streams
from threadctx.driver import get_device


class Writer:
    """It keeps the prompt on itself, as a model with a static cache does."""

    def __init__(self, ended=None):
        self.gpu, self.ended = get_device(), [] if ended is None else ended

    def stream(self, prompt, count=4):
        self.prompt, thread = prompt, threading.current_thread()
        try:
            for _ in range(count):
                time.sleep(0.001)
                yield self.prompt, get_device() == self.gpu, threading.current_thread() is thread
        finally:
            self.ended.append(get_device() == self.gpu)

    async def astream(self, prompt):
        self.prompt = prompt
        for _ in range(4):
            await asyncio.sleep(0.001)
            yield self.prompt, get_device() == self.gpu, True


@pytest.mark.any_gpus
def test_each_caller_gets_its_own_tokens():
    async def read(pool, prompt):
        return [token async for token in await pool.acall(prompt)]

    async def read_all(pool):
        return await asyncio.gather(*(read(pool, n) for n in range(12)))

    right = [[(n, True, True)] * 4 for n in range(12)]
    with ReplicaPool(lambda: Writer().stream, devices=[1, 2]) as pool:
        with ThreadPoolExecutor(6) as callers:
            assert list(callers.map(lambda n: list(pool(n)), range(12))) == right
        assert [list(each) for each in pool.map(range(12))] == asyncio.run(read_all(pool)) == right
    with ReplicaPool(lambda: Writer().astream, devices=[1, 2]) as pool:
        assert asyncio.run(read_all(pool)) == right


@pytest.mark.any_gpus
def test_a_stream_that_is_closed_dropped_or_cancelled_frees_its_replica():
    async def give_up(stream):
        async def read():
            async for _ in stream:
                pass

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(read(), 0.01)

    ended = []
    with ReplicaPool(lambda: Writer(ended).stream, devices=1) as pool:
        next(kept := pool("closed"))
        kept.close()
        next(pool("dropped"))
        pool("never started")
        asyncio.run(give_up(kept := pool("cancelled", 10**6)))
        last = pool("open while the pool closes")
    assert (len(list(last)), ended) == (4, [True] * 4)
    with ReplicaPool(lambda: Writer().astream, devices=1) as pool:
        assert [pool(n) and n for n in range(3)] == [0, 1, 2]


@pytest.mark.any_gpu
def test_misuse(monkeypatch):
    monkeypatch.setattr(streams, "_PATIENCE", 0)
    with ReplicaPool(lambda: Writer().stream) as pool:
        with pytest.raises(ThreadCtxError, match="Use map"):
            pool.many([1, 2])
        with pytest.raises(ThreadCtxError, match="Use map"):
            asyncio.run(pool.amany([1, 2]))
        with contextlib.closing(pool(1)), pytest.raises(ThreadCtxError, match="wait for ever"):
            pool(2)
    with ReplicaPool(lambda: asyncio.sleep) as pool, pytest.raises(ThreadCtxError, match="acall"):
        pool(0)


@pytest.mark.web
@pytest.mark.simulated_gpus(1)
def test_a_streamed_response_whose_client_leaves(tmp_path):
    import uvicorn
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app, ended, path = FastAPI(), [], str(tmp_path / "socket")
    writer = Writer(ended)
    pool = ReplicaPool(lambda: lambda: (str(token) for token in writer.stream("a", 10**6)))

    @app.get("/")
    async def write():
        return StreamingResponse(await pool.acall())

    async def main():
        server = uvicorn.Server(uvicorn.Config(app, uds=path, log_level="error"))
        serving = asyncio.create_task(server.serve())
        while not server.started:
            await asyncio.sleep(0.01)
        for _ in range(3):  # each needs the one replica
            reader, client = await asyncio.open_unix_connection(path)
            client.write(b"GET / HTTP/1.1\r\nHost: test\r\n\r\n")
            await asyncio.wait_for(reader.readuntil(b"True"), 30)
            client.close()
        server.should_exit = True
        await serving

    with pool:
        asyncio.run(main())
        wait_until(lambda: len(ended) == 3)
