"""The time to import threadctx in a new interpreter."""

import subprocess
import sys
from functools import partial

from measure import interleave, target


def import_time(module: str) -> float:
    source = f"from time import perf_counter as t; s = t(); import {module}; print(t() - s)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", source]))


def main() -> None:
    cases = {name: partial(import_time, name) for name in ("threadctx", "json")}
    target("milliseconds", interleave(cases, "ms", 15)["threadctx"].median, at_most=20)
