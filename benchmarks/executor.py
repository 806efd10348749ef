"""Empty tasks through four workers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from measure import interleave, per_second, target

from threadctx import GpuThreadPoolExecutor, gpu_context

TASKS = 2_000


def nothing(_: int) -> None:
    pass


def rate(pool: ThreadPoolExecutor) -> float:
    return per_second(TASKS, lambda: list(pool.map(nothing, range(TASKS))))


def main() -> None:
    pools = {
        "ThreadPoolExecutor": ThreadPoolExecutor(4),
        "submitter's context": GpuThreadPoolExecutor(4),
        "devices=['cuda0']": GpuThreadPoolExecutor(4, devices=["cuda0"]),
    }
    with gpu_context("cuda0"):
        rates = interleave({name: partial(rate, pool) for name, pool in pools.items()}, "/s", 101)
    standard = rates.pop("ThreadPoolExecutor").median
    for name, figure in rates.items():
        target(f"{name} / standard", figure.median / standard, at_least=0.9)
    for pool in pools.values():
        pool.shutdown()
