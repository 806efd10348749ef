"""A pool behind two workers survives bad token ids, and comes back after a real assert."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support import wait_until, write
from support.servers import free_port, get, running

SERVICE = """
    import os, torch
    from fastapi import FastAPI, HTTPException
    from threadctx.integrations.asgi import GpuMiddleware
    from threadctx.integrations.torch import ModelPool

    class Checked(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) + super().forward(100 * (ids == 7))

    pool = ModelPool(Checked(100, 8), devices="all", replay=True, max_batch_size=16)
    pool.warm_up(torch.tensor([1]))
    app = FastAPI()
    app.add_middleware(GpuMiddleware)

    @app.get("/{token}")
    async def look_up(token: int):
        try:
            await pool.acall(torch.tensor([token]))
        except IndexError as error:
            raise HTTPException(422) from error
        return os.getpid()
"""


@pytest.mark.real_gpu
@pytest.mark.timeout(300)
def test_bad_token_ids_fail_alone_and_an_assert_replaces_the_worker(tmp_path):
    def ask(token):
        with suppress(OSError):
            return get(port, f"/{token}")

    write(tmp_path / "service.py", SERVICE)
    port = free_port()
    command = sys.executable, "-m", "uvicorn", "service:app", "--workers", 2, "--port", port
    with running(*command, "--timeout-worker-healthcheck", 120, folder=tmp_path, port=port):
        with ThreadPoolExecutor(16) as clients:
            tokens = [10**6 if n % 100 == 0 else 10 + n % 90 for n in range(2000)]
            answers = list(clients.map(ask, tokens))
        assert [answer == 422 for answer in answers] == [token == 10**6 for token in tokens]
        assert {None, 500, 503}.isdisjoint(answers)
        workers = set(answers) | {None, 500, 503}
        assert ask(7) == 500  # an index that the model computes, which no check sees
        wait_until(lambda: ask(1) not in workers, 200)
