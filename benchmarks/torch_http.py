"""The Transformers example behind uvicorn in float16, beside a batcher written by hand.

Half of the requests have one text, and the rest up to 200.
"""

from __future__ import annotations

import asyncio
import json
import os
import random
import runpy
import socket
import statistics
import time
from functools import partial
from pathlib import Path

from measure import interleave, target
from middleware import clients_of
from texts import minilm, paragraphs

SERVER = "uvicorn --fd {} --log-level error --timeout-keep-alive 600 --factory torch_http:make_app"
WAYS, CONNECTIONS, SECONDS = ("by-hand", "embed"), 16, 1.5


def make_app() -> object:
    import torch
    from texts import sentence_transformer
    from torch_text import HandBatcher

    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    os.environ |= {"MODEL": minilm(), "RERANKER": minilm(), "DTYPE": "float16"}
    app = runpy.run_path(str(Path(__file__).parents[1] / "examples/transformers_service.py"))["app"]
    batcher = HandBatcher(sentence_transformer(torch.float16))

    @app.post("/by-hand")
    async def embed(texts: list[str]) -> list[list[float]]:
        return [vector.tolist() for vector in await asyncio.wrap_future(batcher.submit(texts))]

    return app


def rate(links: list[socket.socket], way: str, waits: list[float]) -> float:
    """Texts a second. `waits` gets the seconds that each request of one text took."""
    texts, began = paragraphs(), time.perf_counter()

    async def ask(seed: int, link: socket.socket) -> int:
        chance, served = random.Random(f"{seed} {len(waits)}"), 0
        reader, writer = await asyncio.open_connection(sock=link.dup())
        while (sent := time.perf_counter()) < began + SECONDS:
            count = chance.choice([1, chance.randint(2, 200)])
            body = json.dumps(chance.sample(texts, count))
            head = f"Host: x\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            writer.write(f"POST /{way} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            reply = (await reader.readuntil(b"\r\n\r\n")).lower()
            assert reply.startswith(b"http/1.1 200"), reply
            await reader.readexactly(int(reply.partition(b"content-length:")[2].split()[0]))
            waits.extend([time.perf_counter() - sent] * (count == 1))
            served += count
        writer.close()
        return served

    async def ask_all() -> int:
        return sum(await asyncio.gather(*(ask(*pair) for pair in enumerate(links))))

    return asyncio.run(ask_all()) / (time.perf_counter() - began)


def main() -> None:
    waits: dict[str, list[float]] = {way: [] for way in WAYS}
    with clients_of(SERVER, "with", CONNECTIONS) as links:
        for way in WAYS:
            rate(links, way, [])
        found = interleave({way: partial(rate, links, way, waits[way]) for way in WAYS}, "/s", 2)
    peer, ours = (statistics.quantiles(waits[way], n=100)[-1] for way in WAYS)
    print(f"  99th percentile for one text: {1e3 * ours:.0f} ms, and by hand {1e3 * peer:.0f} ms")
    target("the example / by hand", found["embed"].median / found["by-hand"].median, at_least=2)
    target("its 99th percentile / by hand", ours / peer, at_most=1)
