"""PyTorch at one row a call, from CPU tensors to CPU tensors. MODELS=lstm,mlp chooses some."""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import batched
import torch
from measure import interleave, per_second, target
from serving import print_latency, rate, warm_up
from torch_models import build, eagerly, on_lists

from threadctx import ReplicaPool
from threadctx.integrations.torch import ModelPool

CROWDS, ROUNDS, SECONDS = (1, 8, 64), 3, 0.25
TARGETS = {"minilm": (3.5, 17, 50), "resnet18": (3, 9, 16), "lstm": (1.7, 11), "mlp": (3, 4)}


def by_hand(model: Any, example: Any) -> Any:
    """A CUDA graph with its own stream and pinned memory, for one thread."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    source, sink = example.clone().pin_memory(), eagerly(model, example).pin_memory()

    def work() -> None:
        sink.copy_(model(source.to("cuda", non_blocking=True)), non_blocking=True)

    with torch.no_grad(), torch.cuda.stream(stream):
        work()
        with torch.cuda.graph(graph, stream=stream):
            work()
    staged, answer = source.numpy(), sink.numpy()

    def call(x: Any) -> Any:
        staged[...] = x.numpy()
        torch.cuda.set_stream(stream)
        graph.replay()
        stream.synchronize()
        return torch.from_numpy(answer.copy())

    return call


def rates(cases: dict[str, list[Any]], requests: list[Any]) -> dict[str, float]:
    timings = {name: partial(rate, callers, requests, SECONDS) for name, callers in cases.items()}
    return {name: figure.median for name, figure in interleave(timings, "/s", ROUNDS).items()}


def measure_model(name: str) -> None:
    model, requests = build(name)
    eager, graphs = partial(eagerly, model), [by_hand(model, requests[0]) for _ in range(8)]
    for rows in range(1, 65):
        eager(torch.cat(requests[:rows]))
    # It polls for as long as it lives, which would slow the others.
    peer = batched.dynamically(
        lambda rows: list(on_lists(model)(rows)), batch_size=64, timeout_ms=0.5
    )
    (peers_rate,) = rates({"`batched`, 64": [peer] * 64}, requests).values()
    peer.shutdown()
    with ModelPool(model, replay=True, max_batch_size=64) as pool:
        size = warm_up(pool, requests[:1])[1]
        for request, answer in zip(requests, pool.map(requests)):
            torch.testing.assert_close(answer, eager(request), rtol=1e-2, atol=1e-2)
        cases = {"eager, 1": [eager], "eager, 8": [eager] * 8}
        cases |= {"graphs by hand, 1": graphs[:1], "graphs by hand, 8": graphs}
        found = rates(cases | {f"ModelPool, {n}": [pool] * n for n in CROWDS}, requests)
        for n, least in zip(CROWDS, TARGETS[name]):
            target(
                f"{n} callers / eager", found[f"ModelPool, {n}"] / found["eager, 1"], at_least=least
            )
            print_latency(f"{n} callers", [pool] * n, requests)
        print(f"  {pool.stats()}")
        if name == "resnet18":
            target("MB", size, at_most=1500)
            large = [torch.rand(256, 3, 224, 224, device="cuda")]
            pool.warm_up(large[0])
            ways = {"eager, 256 rows": [eager], "ModelPool, 256 rows": [lambda x: pool(x).cpu()]}
            plain, ours = rates(ways, large).values()
            target("256 rows on the GPU / eager", ours / plain, at_least=0.98)
    if name == "minilm":
        measure_replica_pool(model, requests, peers_rate)


def measure_replica_pool(model: Any, requests: list[Any], peers_rate: float) -> None:
    with ReplicaPool(lambda: on_lists(model), max_batch_size=64) as pool:
        cases = {"eager, 1": [partial(eagerly, model)]}
        found = rates(cases | {f"ReplicaPool, {n}": [pool] * n for n in CROWDS}, requests)
        found["`batched`, 64"] = peers_rate
        for n, baseline, least in (
            (1, "eager, 1", 0.93),
            (8, "eager, 1", 3),
            (64, "`batched`, 64", 1.2),
        ):
            target(
                f"{n} callers / {baseline}",
                found[f"ReplicaPool, {n}"] / found[baseline],
                at_least=least,
            )
            print_latency(f"{n} callers", [pool] * n, requests)
        loops = {
            "full batches by hand": lambda: [list(on_lists(model)(requests)) for _ in range(100)],
            "ReplicaPool.map": lambda: list(pool.map(requests * 100)),
        }
        timings = {name: partial(per_second, 6400, loop) for name, loop in loops.items()}
        plain, ours = interleave(timings, "/s", ROUNDS).values()
        target("map / by hand", ours.median / plain.median, at_least=0.8)


def main() -> None:
    for name in os.environ.get("MODELS", ",".join(TARGETS)).split(","):
        print(f" {name}:", flush=True)
        measure_model(name)
