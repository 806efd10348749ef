"""The README's pool and the FastAPI quick start, beside one plain thread."""

from __future__ import annotations

import asyncio
import copy
from functools import partial
from typing import Any

import torch
from measure import interleave, per_second, target
from serving import rate
from snippets import run_snippet
from torch_models import eagerly

CALLS, TASKS = 3200, 64


def compare(cases: dict[str, Any]) -> None:
    plain, *others = interleave(cases, "/s", 3).values()
    for name, figure in zip(list(cases)[1:], others):
        target(f"{name} / one plain thread", figure.median / plain.median, at_least=1)


def time_readme() -> None:
    names, requests = run_snippet("README.md", "ModelPool"), list(torch.rand(8, 1, 32, 384))
    plain = partial(eagerly, copy.deepcopy(names["model"]).cuda())
    with names["pool"] as pool:
        cases = {"README, plain": [plain], "1 caller": [pool], "8 callers": [pool] * 8}
        compare({name: partial(rate, callers, requests, 0.3) for name, callers in cases.items()})


def time_fastapi() -> None:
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


def main() -> None:
    time_readme()
    time_fastapi()
