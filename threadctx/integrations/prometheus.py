"""Serving pools' statistics for Prometheus: `REGISTRY.register(PoolCollector(embed=pool))`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from threadctx._serving.pool import Pool

__all__ = ["PoolCollector"]

# By key in `stats()`: a name, whether it only grows, a label for a dict's keys, and the help.
_METRICS = {
    "calls": ("calls", True, None, "Calls that have run"),
    "batches": ("batches", True, None, "Batches that have run"),
    "errors": ("errors", True, None, "Calls that raised"),
    "rejected": ("rejected", True, None, "Calls refused for max_waiting or queue_timeout"),
    "replayed": ("replayed", True, None, "Calls that were replayed"),
    "devices": ("device_calls", True, "gpu", "Calls that have run on each GPU"),
    "not_batched_because": ("not_batched", True, "reason", "Waiting calls that ran alone"),
    "not_replayed_because": ("not_replayed", True, "reason", "Calls that were not replayed"),
    "waiting": ("waiting", False, None, "Calls in the queue"),
    "memory": ("memory_bytes", False, "gpu", "The memory that recordings take"),
}
_HISTOGRAMS = {
    "batch_size": "Calls in a batch",
    "queue_seconds": "A call's time in the queue",
    "run_seconds": "A batch's time running",
}


class PoolCollector:
    """A collector for `prometheus_client`. Each pool's keyword is its label `pool`.

    The metrics are named `threadctx_pool_...`. They are the counts in `stats()`, and histograms of
    `batch_size`, `queue_seconds` and `run_seconds`.

    For example:

        prometheus_client.REGISTRY.register(PoolCollector(embed=embed, rerank=rerank))
    """

    def __init__(self, **pools: Pool[Any]) -> None:
        if not pools or not all(isinstance(pool, Pool) for pool in pools.values()):
            raise TypeError("PoolCollector takes serving pools by name: PoolCollector(embed=pool).")
        self._pools = pools

    def collect(self) -> Iterator[Any]:
        from prometheus_client import core

        stats = {name: pool.stats() for name, pool in self._pools.items()}
        for key, (name, grows, label, text) in _METRICS.items():
            kind = core.CounterMetricFamily if grows else core.GaugeMetricFamily
            family = kind(
                f"threadctx_pool_{name}", text, labels=["pool", label or ""][: 1 + bool(label)]
            )
            for pool, found in stats.items():
                for part, value in (
                    found.get(key, {}).items() if label else [("", found.get(key, 0))]
                ):
                    family.add_metric([pool, str(part)], value)
            yield family
        meters = {name: pool._scheduler.meter.histograms() for name, pool in self._pools.items()}
        for at, (name, text) in enumerate(_HISTOGRAMS.items()):
            histogram = core.HistogramMetricFamily(f"threadctx_pool_{name}", text, labels=["pool"])
            for pool, found in meters.items():
                counts, total = found[at]
                bounds = (f"{bound:g}".replace("inf", "+Inf") for bound in counts)
                histogram.add_metric([pool], list(zip(bounds, accumulate(counts.values()))), total)
            yield histogram
