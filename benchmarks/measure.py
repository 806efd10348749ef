"""Interleaved measurement, so that drift in the machine touches every case alike."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass
class Figure:
    median: float
    low: float  # the first quartile
    high: float  # the third
    unit: str

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1
        median, low, high = (f"{x:,.{digits}f}" for x in (self.median, self.low, self.high))
        return f"{median:>9} {self.unit} ({low} to {high})"


def interleave(cases: dict[str, Callable[[], float]], unit: str, rounds: int) -> dict[str, Figure]:
    """Runs each case once to warm up, then `rounds` times in rotation, and prints the figures."""
    gc.freeze()  # a full collection with PyTorch loaded takes longer than a round
    samples: dict[str, list[float]] = {name: [] for name in cases}
    names = list(cases)
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            samples[name].append(cases[name]())
    gc.unfreeze()
    figures = {}
    for name, values in samples.items():
        low, median, high = statistics.quantiles(values[1:], n=4, method="inclusive")
        figures[name] = Figure(median, low, high, unit)
        print(f"  {name:<46}{figures[name]}", flush=True)
    return figures


def per_second(count: int, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def target(
    what: str, value: float, *, at_most: float | None = None, at_least: float | None = None
) -> None:
    met = value <= at_most if at_most is not None else value >= at_least
    bound = f"at most {at_most:.3g}" if at_most is not None else f"at least {at_least:.3g}"
    print(f"  {'met' if met else 'MISSED'}: {what} = {value:.3f}, {bound}", flush=True)
