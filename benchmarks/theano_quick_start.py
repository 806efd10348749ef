"""The Keras quick start, beside `model.predict` on one plain thread."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import partial

from measure import interleave, per_second, target
from snippets import run_snippet
from theano_setup import floats, start


def main() -> None:
    start()
    names, requests = run_snippet("docs/quickstart.md", "import keras"), list(floats(2000, 1, 64))
    with names["pool"] as pool, ThreadPoolExecutor(8) as threads:
        cases = {
            "one plain thread": lambda: list(map(names["model"].predict, requests)),
            "the pool, 8 threads": lambda: list(threads.map(pool.predict, requests)),
        }
        timings = {name: partial(per_second, len(requests), work) for name, work in cases.items()}
        plain, ours = interleave(timings, "/s", 3).values()
    target("the pool / one plain thread", ours.median / plain.median, at_least=1)
