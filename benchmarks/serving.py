"""Timing a server's calls from many threads."""

from __future__ import annotations

import asyncio
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any


def rate(
    callers: Sequence[Callable[[Any], object]],
    requests: list[Any],
    seconds: float = 0.15,
    times: list[float] | None = None,
) -> float:
    """Queries a second, with a thread for each of `callers`. `times` gets each one's seconds."""
    taken: list[float] = []
    window: list[float] = []
    together = threading.Barrier(len(callers), lambda: window.append(time.perf_counter()))

    def ask(first: int, call: Callable[[Any], object]) -> None:
        together.wait()
        now, end = time.perf_counter(), window[0] + seconds
        for request in islice(cycle(requests), first * len(requests) // len(callers), None):
            call(request)
            before, now = now, time.perf_counter()
            taken.append(now - before)
            if now > end:
                return window.append(now)

    threads = [threading.Thread(target=ask, args=pair) for pair in enumerate(callers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(window) > len(callers), "a caller failed"
    if times is not None:
        times += taken
    return len(taken) / (max(window) - window[0])


def task_rate(call: Callable[[Any], Any], tasks: int, requests: list[Any], seconds: float) -> float:
    """As `rate`, with asyncio's tasks."""
    began, unasked = time.perf_counter(), cycle(requests)

    async def ask() -> int:
        count = 0
        while time.perf_counter() < began + seconds:
            await call(next(unasked))
            count += 1
        return count

    async def ask_all() -> int:
        return sum(await asyncio.gather(*(ask() for _ in range(tasks))))

    return asyncio.run(ask_all()) / (time.perf_counter() - began)


def warm_up(pool: Any, examples: list[Any]) -> tuple[float, float]:
    """The seconds and the MB of GPU memory that a PyTorch pool takes."""
    import torch

    torch.cuda.empty_cache()
    free, began = torch.cuda.mem_get_info()[0], time.perf_counter()
    for example in examples:
        pool.warm_up(example)
    took = time.perf_counter() - began
    torch.cuda.empty_cache()
    size = (free - torch.cuda.mem_get_info()[0]) / 1e6
    print(f"  warming up: {took:.1f} s, {size:.0f} MB", flush=True)
    return took, size


def print_latency(
    name: str, callers: Sequence[Callable[[Any], object]], requests: list[Any]
) -> None:
    times: list[float] = []
    rate(callers, requests, 0.3, times)
    median, worst = statistics.median(times), statistics.quantiles(times, n=100)[-1]
    print(f"  {name}: median {1e6 * median:,.0f} us, 99th percentile {1e6 * worst:,.0f} us")
