"""From text to vectors with MiniLM, on real paragraphs. DTYPES=float16 chooses one."""

from __future__ import annotations

import asyncio
import gc
import os
import queue
import statistics
import threading
import time
from concurrent.futures import Future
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


def measure_peers(dtype: Any, texts: list[str]) -> tuple[Any, float, float]:
    """The model, and `encode`'s rates for one text at a time and for the whole list."""
    model = sentence_transformer(dtype)
    few = texts[:40]
    cases = {"encode, one text": partial(per_second, 40, lambda: list(map(model.encode, few)))}
    for size in (64, 256):
        whole = partial(model.encode, texts, batch_size=size)
        cases[f"encode, the whole list by {size}"] = partial(per_second, len(texts), whole)
    one, *whole = (figure.median for figure in interleave(cases, "/s", ROUNDS).values())
    if not os.environ.get("NO_PEERS"):
        by_hand, peer = (
            HandBatcher(model),
            batched.dynamically(model.encode, batch_size=64, timeout_ms=0.5),
        )
        ways = {"a batcher by hand": lambda x: by_hand.submit([x]).result(), "`batched`": peer}
        for name, call in ways.items():
            rate([call] * 64, texts, 2)  # each new shape is slow at first
            interleave({f"{name}, 64": partial(rate, [call] * 64, texts, SECONDS)}, "/s", ROUNDS)
        peer.shutdown()
    return model, one, max(whole)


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
    return {
        f"{name}, 64": partial(rate, [pool] * 64, texts, SECONDS),
        f"{name}, 256 tasks": partial(task_rate, pool.acall, 256, texts, SECONDS),
        f"{name}, map": partial(per_second, 4 * len(texts), lambda: list(pool.map(texts * 4))),
    }


def measure(name: str) -> None:
    dtype, texts = getattr(torch, name), paragraphs()
    peer, one, whole = measure_peers(dtype, texts)
    with text_pool(model := Embedder(dtype)) as pool:
        took, size = warm_up(pool, ["long " * LONGEST])
        right = peer.encode(texts[:200], normalize_embeddings=True, convert_to_tensor=True)
        torch.testing.assert_close(
            torch.stack(pool.many(texts[:200])), right.cpu().float(), atol=5e-3, rtol=0
        )
        cases = {f"ModelPool, {n}": partial(rate, [pool] * n, texts, SECONDS) for n in (1, 8)}
        cases |= crowds_of(pool, "ModelPool", texts)
        lone, _, *crowds = (figure.median for figure in interleave(cases, "/s", ROUNDS).values())
        target("one caller / encode of one text", lone / one, at_least=5)
        for case, found, least in zip(list(cases)[2:], crowds, TARGETS[name]):
            target(f"{case} / encode of the whole list", found / whole, at_least=least)
        measure_beside_map(pool, texts)
        measure_checks(pool, texts, crowds[2])
        print(f"  {pool.stats()}")
    with text_pool(model, tokenizer) as pool:
        pool.warm_up("long " * LONGEST)
        interleave(crowds_of(pool, "With Transformers' wrapper", texts), "/s", ROUNDS)
    if name == "float32":
        target("seconds to warm up", took, at_most=4)
        target("MB", size, at_most=2000)
        measure_overload(model, texts, crowds[2])
    print(f"  the GPU's limit: {gpu_limit(model, texts):,.0f} /s")


def main() -> None:
    for name in os.environ.get("DTYPES", ",".join(TARGETS)).split(","):
        print(f" {name}:", flush=True)
        measure(name)
