"""An empty endpoint under real servers on loopback, with GpuMiddleware or a scope, and without."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from measure import interleave, per_second

CLIENTS, ROUNDS = 16, 25


def fastapi_app() -> object:
    from fastapi import FastAPI, Response

    from threadctx import gpu_context
    from threadctx.integrations.asgi import GpuMiddleware

    app = FastAPI()
    if os.environ["MIDDLEWARE"] == "with":
        app.add_middleware(GpuMiddleware)

    @app.get("/async")
    async def on_the_loop() -> object:
        return Response("done")

    async def in_a_scope() -> object:
        with gpu_context(0):
            return Response("done")

    app.get("/scope")(in_a_scope if os.environ["MIDDLEWARE"] == "scope" else on_the_loop)
    app.get("/sync")(lambda: Response("done"))
    return app


def flask_app() -> object:
    from flask import Flask

    from threadctx.integrations.wsgi import GpuMiddleware

    app = Flask(__name__)
    app.get("/sync")(lambda: "done")
    return GpuMiddleware(app) if os.environ["MIDDLEWARE"] == "with" else app


FASTAPI = (
    "uvicorn --fd {} --log-level error --timeout-keep-alive 600 --factory middleware:fastapi_app"
)
FLASK = "gunicorn -b fd://{} --log-level error --keep-alive 600 --threads 4 middleware:flask_app()"
# A name, a server's arguments, what it has of ours, and its endpoints.
SERVERS = [
    ("FastAPI", FASTAPI, "scope", ["/scope"]),
    ("FastAPI", FASTAPI, "with", ["/async", "/sync"]),
    ("Flask", FLASK, "with", ["/sync"]),
]


@contextlib.contextmanager
def clients_of(arguments: str, side: str, count: int = CLIENTS) -> Iterator[list[socket.socket]]:
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        home = stack.enter_context(tempfile.TemporaryDirectory())  # gunicorn writes there
        server = subprocess.Popen(
            [sys.executable, "-m", *arguments.format(listener.fileno()).split()],
            env={**os.environ, "MIDDLEWARE": side, "HOME": home},
            cwd=Path(__file__).parent,
            pass_fds=[listener.fileno()],
            # Where its threads happen to be placed would outweigh what is measured.
            preexec_fn=lambda: os.sched_setaffinity(0, {max(os.sched_getaffinity(0))}),
        )
        stack.callback(server.wait)
        stack.callback(server.terminate)
        address = listener.getsockname()
        yield [stack.enter_context(socket.create_connection(address, 120)) for _ in range(count)]


def rate(links: list[socket.socket], path: str) -> float:
    request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()

    def work() -> None:
        for _ in range(ROUNDS):
            for link in links:
                link.sendall(request)
            for link in links:
                answer = b""
                while not answer.endswith(b"done"):
                    if not (more := link.recv(4096)):
                        raise ConnectionError(answer)
                    answer += more

    return per_second(CLIENTS * ROUNDS, work)


def main() -> None:
    for name, arguments, ours, paths in SERVERS:
        with clients_of(arguments, "without") as bare, clients_of(arguments, ours) as bound:
            for path in paths:
                cases = {
                    f"{name} {path}, without": partial(rate, bare, path),
                    f"{name} {path}, with": partial(rate, bound, path),
                }
                without, with_it = interleave(cases, "/s", 41).values()
                ratio = with_it.median / without.median
                print(f"  {name} {path}, with / without = {ratio:.3f}")
