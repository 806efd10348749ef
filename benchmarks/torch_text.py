"""From text to vectors with MiniLM, on real paragraphs.

DTYPES=float16 chooses one, and NO_PEERS=1 leaves out the other ways to serve it.
"""

from __future__ import annotations

import asyncio
import gc
import os
import queue
import statistics
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import batched
import torch
from measure import interleave, per_second, target
from serving import rate, task_rate, warm_up
from texts import LONGEST, Embedder, paragraphs, sentence_transformer, text_pool, tokenizer

from threadctx import PoolFullError

SECONDS, ROUNDS = 0.3, 3
BATCH_SIZES = 64, 256  # for `encode` and the pool alike
CROWDS = "64 threads", "256 tasks", "map"
TARGETS = {"float16": (2.2, 4, 5), "float32": (1.2, 1.8, 2.5)}


class HandBatcher:
    """One thread gives `encode` all that is waiting, which that sorts by length."""

    def __init__(self, model: Any) -> None:
        self._model, self._waiting = model, queue.SimpleQueue()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, texts: list[str]) -> Future[Any]:
        self._waiting.put((texts, future := Future()))
        return future

    def _serve(self) -> None:
        while True:
            requests = [self._waiting.get()]
            while not self._waiting.empty():
                requests.append(self._waiting.get())
            texts = [text for own, _ in requests for text in own]
            vectors = iter(self._model.encode(texts, batch_size=128, normalize_embeddings=True))
            for own, future in requests:
                future.set_result([next(vectors) for _ in own])


def gpu_limit(model: Any, texts: list[str]) -> float:
    """Texts a second in full batches that are always queued, padded to multiples of 32."""
    lengths, seconds = [len(ids) for ids in tokenizer()(texts).input_ids], 0.0
    for length in range(32, LONGEST + 1, 32):
        ids, graph = (
            torch.ones(8192 // length, length, dtype=int, device="cuda"),
            torch.cuda.CUDAGraph(),
        )
        with torch.no_grad():
            model(input_ids=ids, attention_mask=ids.tril(length - 2))
            with torch.cuda.graph(graph):
                model(input_ids=ids, attention_mask=ids)
        work = partial(per_second, 5 * len(ids))
        speed = work(
            lambda graph=graph: ([graph.replay() for _ in range(5)], torch.cuda.synchronize())
        )
        seconds += sum(length - 32 < each <= length for each in lengths) / speed
    return len(texts) / seconds


def measure_peers(model: Any, texts: list[str]) -> None:
    by_hand = HandBatcher(model)
    peer = batched.dynamically(model.encode, batch_size=64, timeout_ms=0.5)
    ways = {"a batcher by hand": lambda x: by_hand.submit([x]).result(), "`batched`": peer}
    for name, call in ways.items():
        rate([call] * 64, texts, 2)  # each new shape is slow at first
        interleave({f"{name}, 64": partial(rate, [call] * 64, texts, SECONDS)}, "/s", ROUNDS)
    peer.shutdown()


def measure_beside_map(pool: Any, texts: list[str]) -> None:
    is_done, times, before = threading.Event(), [], pool.stats()
    bulk = threading.Thread(target=lambda: any(is_done.is_set() for _ in pool.map(cycle(texts))))
    gc.freeze()
    bulk.start()
    time.sleep(0.3)
    runs, batches = (pool.stats()[name] - before[name] for name in ("run_seconds", "batches"))
    for text in texts[:400]:
        time.sleep(0.001)
        times.append(1 / per_second(1, partial(pool, text)))
    is_done.set()
    bulk.join()
    usual, worst = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"  beside an endless map: median {1e3 * usual:.1f} ms, p99 {1e3 * worst:.1f} ms")
    target("p99 / the mean time of the map's batches", worst * batches / runs, at_most=3)


def measure_overload(model: Any, texts: list[str], full_rate: float) -> None:
    """Requests of 100 texts come at ten times the full rate."""

    async def ask(request: list[str]) -> int:
        try:
            return len(await pool.amany(request))
        except PoolFullError:
            return 0

    async def flood() -> float:
        tasks, began = [], time.perf_counter()
        while (elapsed := time.perf_counter() - began) < 3:
            while 100 * len(tasks) < 10 * full_rate * elapsed:
                at = 100 * len(tasks) % (len(texts) - 100)
                tasks.append(asyncio.create_task(ask(texts[at : at + 100])))
            memory[int(elapsed)] = resident_bytes()
            await asyncio.sleep(0.005)
        return sum(await asyncio.gather(*tasks)) / (time.perf_counter() - began)

    memory: dict[int, int] = {}
    with text_pool(model, queue_timeout=0.2) as pool:
        pool.warm_up("long " * LONGEST)
        list(pool.map(texts * 4))
        target(
            "answers at ten times the load / map", asyncio.run(flood()) / full_rate, at_least=0.9
        )
    target(
        "MB gained from its first second to its third", (memory[2] - memory[0]) / 1e6, at_most=20
    )


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure_checks(pool: Any, texts: list[str], full_rate: float) -> None:
    """Timed alone, since a pool with and without them would differ by less than its noise."""
    backend = pool._backend
    calls = backend.preprocess(None, [backend.prepare((text,), {}) for text in texts])
    assert calls[0].kind.limits
    checks = per_second(len(calls), lambda: all(call.is_in_range() for call in calls))
    target("the checks' share of a call", full_rate / checks, at_most=0.03)


def crowds_of(pool: Any, name: str, texts: list[str]) -> dict[str, Any]:
    ways = (
        partial(rate, [pool] * 64, texts, SECONDS),
        partial(task_rate, pool.acall, 256, texts, SECONDS),
        partial(per_second, 4 * len(texts), lambda: list(pool.map(texts * 4))),
    )
    return {f"{name}, {crowd}": way for crowd, way in zip(CROWDS, ways)}


def measure_rates(name: str, peer: Any, pools: dict[int, Any], texts: list[str]) -> float:
    """Returns the first pool's rate with `map`."""
    first, right = pools[BATCH_SIZES[0]], peer.encode(texts[:300], normalize_embeddings=True)
    cases = {
        "encode, one text": partial(per_second, 20, lambda: list(map(peer.encode, texts[:20]))),
        "ModelPool, 1 thread": partial(rate, [first], texts, SECONDS),
    }
    for size, pool in pools.items():
        vectors = torch.stack(pool.many(texts[:300]))
        torch.testing.assert_close(vectors, torch.tensor(right).float(), atol=5e-3, rtol=0)
        whole = partial(peer.encode, texts, batch_size=size)
        cases[f"encode by {size}"] = partial(per_second, len(texts), whole)
        cases |= crowds_of(pool, f"ModelPool by {size}", texts)
    rates = {case: figure.median for case, figure in interleave(cases, "/s", ROUNDS).items()}
    lone = rates["ModelPool, 1 thread"] / rates["encode, one text"]
    target("one caller / encode of one text", lone, at_least=5)
    baseline = max(rates[f"encode by {size}"] for size in pools)
    for crowd, least in zip(CROWDS, TARGETS[name]):
        best = max(rates[f"ModelPool by {size}, {crowd}"] for size in pools)
        target(f"{crowd} / encode of the whole list", best / baseline, at_least=least)
    return rates[f"ModelPool by {BATCH_SIZES[0]}, map"]


def measure(name: str) -> None:
    dtype, texts = getattr(torch, name), paragraphs()
    peer, model = sentence_transformer(dtype), Embedder(dtype)
    with ExitStack() as stack:
        pools = {n: stack.enter_context(text_pool(model, max_batch_size=n)) for n in BATCH_SIZES}
        (took, size), *_ = [warm_up(pool, ["long " * LONGEST]) for pool in pools.values()]
        full_rate = measure_rates(name, peer, pools, texts)
        measure_beside_map(pools[BATCH_SIZES[0]], texts)
        measure_checks(pools[BATCH_SIZES[0]], texts, full_rate)
    if name == "float32":
        target("seconds to warm up", took, at_most=4)
        target("MB", size, at_most=2000)
        measure_overload(model, texts, full_rate)
    if not os.environ.get("NO_PEERS"):
        measure_peers(peer, texts)
        with text_pool(model, tokenizer) as pool:
            pool.warm_up("long " * LONGEST)
            interleave(crowds_of(pool, "With Transformers' wrapper", texts), "/s", ROUNDS)
        print(f"  the GPU's limit: {gpu_limit(model, texts):,.0f} /s")


def main() -> None:
    for name in os.environ.get("DTYPES", ",".join(TARGETS)).split(","):
        print(f" {name}:", flush=True)
        measure(name)
