"""Timing a server's calls, for the replay benchmark and for its peer."""

from __future__ import annotations

import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any


def rate(
    callers: Sequence[Callable[[Any], object]], requests: list[Any], seconds: float = 0.15
) -> float:
    """Queries a second, with a thread for each of `callers`."""
    counts, together = [], threading.Barrier(len(callers) + 1)

    def ask(call: Callable[[Any], object]) -> None:
        together.wait()
        count, end = 0, time.perf_counter() + seconds
        while time.perf_counter() < end:
            for request in requests:
                call(request)
            count += len(requests)
        counts.append(count)

    threads = [threading.Thread(target=ask, args=(call,)) for call in callers]
    for thread in threads:
        thread.start()
    began = time.perf_counter()
    together.wait()
    for thread in threads:
        thread.join()
    return sum(counts) / (time.perf_counter() - began)


def print_latency(
    name: str, callers: Sequence[Callable[[Any], object]], requests: list[Any]
) -> None:
    times = []

    def timed(call: Callable[[Any], object]) -> Callable[[Any], None]:
        def ask(request: Any) -> None:
            began = time.perf_counter()
            call(request)
            times.append(1e6 * (time.perf_counter() - began))

        return ask

    for _ in range(2):
        rate([timed(call) for call in callers], requests)
    median, worst = (
        statistics.median(times),
        statistics.quantiles(times, n=100, method="inclusive")[-1],
    )
    print(f"  {name}: median {median:,.0f} us, 99th percentile {worst:,.0f} us")
