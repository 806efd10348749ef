"""Pools of models from torch.compile, in float16. MODELS=minilm chooses one."""

from __future__ import annotations

import os
from functools import partial

import torch
import torchvision
from measure import interleave, per_second, target
from serving import rate, warm_up
from torch_models import Mean, eagerly

from threadctx.integrations.torch import ModelPool

TARGETS = {"minilm": 1.2, "resnet50": 1.5}


def measure(name: str) -> None:
    if name == "minilm":
        model, requests = Mean(), list(torch.randint(30000, (64, 1, 128)))
    else:
        model, requests = torchvision.models.resnet50(), list(torch.rand(64, 1, 3, 224, 224).half())
    model.to("cuda", torch.float16).eval()
    make = partial(ModelPool, replay=True, max_batch_size=16)
    with make(model) as plain, make(torch.compile(model)) as fused:
        for pool in (plain, fused):
            warm_up(pool, requests[:1])
        torch.testing.assert_close(fused.many(requests), plain.many(requests), rtol=0.05, atol=0.1)
        own = partial(eagerly, torch.compile(model, mode="reduce-overhead"))  # for one thread only
        list(map(own, requests[:3]))
        cases = {"reduce-overhead, 1": partial(per_second, 320, lambda: [*map(own, requests * 5)])}
        for count in (1, 32):
            for kind, pool in (("plain", plain), ("compiled", fused)):
                cases[f"{kind} pool, {count}"] = partial(rate, [pool] * count, requests, 0.3)
        peer, plain_lone, lone, crowd, fused_crowd = (
            f.median for f in interleave(cases, "/s", 3).values()
        )
    target("compiled / plain, 1 caller", lone / plain_lone, at_least=TARGETS[name])
    target("compiled / plain, 32 callers", fused_crowd / crowd, at_least=TARGETS[name])
    target("compiled / reduce-overhead, 1 caller", lone / peer, at_least=1)


def main() -> None:
    for name in os.environ.get("MODELS", ",".join(TARGETS)).split(","):
        print(f" {name}:", flush=True)
        measure(name)
