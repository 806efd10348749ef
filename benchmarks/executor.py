"""Empty tasks through four workers."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from measure import interleave, per_second, target

from threadctx import GpuThreadPoolExecutor, gpu_context

TASKS = 2_000
WORKERS = 4


def nothing(_: int) -> None:
    pass


def rate(make_pool: Callable[[int], ThreadPoolExecutor]) -> float:
    # A new pool each time: where its threads happen to be placed lasts as long as they do.
    with make_pool(WORKERS) as pool:
        together = threading.Barrier(WORKERS)
        list(pool.map(lambda _: together.wait(), range(WORKERS)))
        return per_second(TASKS, lambda: list(pool.map(nothing, range(TASKS))))


def main() -> None:
    pools = {
        "ThreadPoolExecutor": ThreadPoolExecutor,
        "submitter's context": GpuThreadPoolExecutor,
        "devices=['cuda0']": partial(GpuThreadPoolExecutor, devices=["cuda0"]),
    }
    with gpu_context("cuda0"):
        rates = interleave({name: partial(rate, pool) for name, pool in pools.items()}, "/s", 201)
    standard = rates.pop("ThreadPoolExecutor").median
    for name, figure in rates.items():
        target(f"{name} / standard", figure.median / standard, at_least=0.9)
