"""The first seconds under 16 callers, with no warming up. CASES=resnet50:float16 chooses one."""

from __future__ import annotations

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, product
from typing import Any

import timm
import torch
from measure import target
from serving import rate
from texts import Embedder, paragraphs, text_pool, tokenizer

from threadctx.integrations.torch import ModelPool

CASES = [*map(":".join, product(("efficientnet_b0", "resnet50", "minilm"), ("float16", "float32")))]
CALLERS, SECONDS = 16, 10


def answers(call: Any, requests: list[Any], is_enough: Any) -> list[float]:
    """When each came. It goes on until `is_enough(times)`, or for ten seconds."""
    times, done, began = [], threading.Event(), time.perf_counter()

    def ask(first: int) -> None:
        for request in islice(cycle(requests), first, None, CALLERS):
            call(request)
            times.append(time.perf_counter() - began)
            if done.is_set():
                return

    with ThreadPoolExecutor(CALLERS) as threads:
        callers = threads.map(ask, range(CALLERS))
        while time.perf_counter() - began < SECONDS and not (times and is_enough(times)):
            time.sleep(0.05)
        done.set()
        list(callers)
    return sorted(times)


def by_second(times: list[float], start: float = 0) -> list[int]:
    ends = range(1, int(times[-1] - start) + 1)
    return [sum(end - 1 <= each - start < end for each in times) for end in ends]


def measure(name: str, dtype: Any) -> None:
    """Each way has a new thread, and so none of PyTorch's plans."""
    if name == "minilm":
        model, requests, tokenize = Embedder(dtype), paragraphs(), tokenizer()
        run = lambda text: model(**tokenize(text, return_tensors="pt").to("cuda"))  # noqa: E731
    else:
        model = timm.create_model(name).to("cuda", dtype).eval()
        requests, run = list(torch.rand(17, 1, 3, 224, 224).to(dtype)), lambda x: model(x.cuda())
    eager = torch.no_grad()(lambda request: run(request).cpu())
    eager(requests[0])  # the process loads its kernels once, for both
    with ThreadPoolExecutor(1) as thread:
        call = lambda request: thread.submit(eager, request).result()  # noqa: E731
        plain = answers(call, requests, lambda times: times[-1] > times[0] + 3.1)
    pool = (
        text_pool(model) if name == "minilm" else ModelPool(model, replay=True, max_batch_size=64)
    )
    with pool:
        ours = answers(pool, requests, lambda times: times[-1] > 4.1 and is_settled(pool))
        while not is_settled(pool):
            rate([pool] * CALLERS, requests, 0.3)
        warm = rate([pool] * CALLERS, requests, 0.5)
    print(f"  one thread: first answer in {plain[0]:.2f} s, then {by_second(plain)}")
    print(f"  ModelPool: first answer in {ours[0]:.2f} s, then {by_second(ours)}; {warm:,.0f} warm")
    print(f"  {pool.stats()}")
    target("the first answer", ours[0], at_most=max(1.5 * plain[0], plain[0] + 0.2))
    slowest = min(by_second(ours, ours[0] + 1), default=0)
    target(
        "its slowest second / one thread's best",
        slowest / max(by_second(plain, plain[0])),
        at_least=1,
    )
    halfway = next((at for at, n in enumerate(by_second(ours), 1) if n >= warm / 2), 99)
    target("seconds to half of the warm rate", halfway, at_most=SECONDS)


def is_settled(pool: Any) -> bool:
    return not pool._torch._placed[0].recordings.has_work()


def main() -> None:
    for case in os.environ.get("CASES", ",".join(CASES)).split(","):
        print(f" {case}:", flush=True)
        name, dtype = case.split(":")
        measure(name, getattr(torch, dtype))
