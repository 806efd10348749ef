"""The FastAPI quick start, beside one plain thread."""

from __future__ import annotations

import asyncio
import copy
from functools import partial
from typing import Any

import torch
from measure import interleave, per_second, target
from snippets import run_snippet
from torch_models import eagerly

CALLS, TASKS = 3200, 64


def compare(cases: dict[str, Any]) -> None:
    plain, *others = interleave(cases, "/s", 3).values()
    for name, figure in zip(list(cases)[1:], others):
        target(f"{name} / one plain thread", figure.median / plain.median, at_least=1)


def main() -> None:
    """Without HTTP, which would add the same to both."""
    names, features = run_snippet("docs/quickstart.md", "FastAPI"), [0.0, 1.0, 2.0, 3.0]
    model = copy.deepcopy(names["model"]).cuda()

    def plain() -> None:
        for _ in range(CALLS):
            eagerly(model, torch.tensor([features]))[0].tolist()

    async def client() -> None:
        for _ in range(CALLS // TASKS):
            await names["predict"](features)

    async def crowd() -> None:
        await asyncio.gather(*(client() for _ in range(TASKS)))

    with names["pool"]:
        cases = {"FastAPI, plain": plain, f"{TASKS} requests at once": lambda: asyncio.run(crowd())}
        compare({name: partial(per_second, CALLS, work) for name, work in cases.items()})
