"""The recipes of docs/serving.md beside one plain thread, with random weights."""

from __future__ import annotations

import runpy
from functools import partial
from pathlib import Path

import torch
from measure import interleave, target
from serving import rate

RECIPES = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "support" / "recipes.py"))


def measure(name: str) -> None:
    pool, plain, requests = RECIPES["make"](name, "cuda", is_small=False)
    served = lambda request: RECIPES["answer"](name, pool(request))  # noqa: E731
    with pool:
        pool.warm_up(requests[-1])
        eager = torch.no_grad()(lambda x: getattr(found := plain(x), "cpu", lambda: found)())
        ways = {"one plain thread": [eager], "1 caller": [served], "16 callers": [served] * 16}
        cases = {
            f"{name}, {way}": partial(rate, each, requests, 0.25) for way, each in ways.items()
        }
        one, lone, crowd = (figure.median for figure in interleave(cases, "/s", 3).values())
    target("1 caller / one plain thread", lone / one, at_least=0.9)
    target("16 callers / one plain thread", crowd / one, at_least=1)


def main() -> None:
    for name in RECIPES["NAMES"]:
        measure(name)
