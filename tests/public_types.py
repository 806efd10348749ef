"""For mypy, by way of `test_types.py`. An unused `type: ignore` fails, so each marks a refusal."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from typing_extensions import assert_type

import threadctx
from threadctx import Binding, ReplicaPool, borrow_gpu, capture, gpu_context, load_once
from threadctx.integrations.torch import ModelPool


def length(text: str) -> int:
    return len(text)


def lengths(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]


async def decorators_keep_the_signature() -> None:
    assert_type(gpu_context(0)(length)("a"), int)
    assert_type(capture()(length)(text="a"), int)
    assert_type(borrow_gpu()(length)("a"), int)
    gpu_context(0)(length)(1)  # type: ignore[arg-type]
    borrow_gpu()(length)(1)  # type: ignore[arg-type]

    @gpu_context(0)
    @borrow_gpu()
    async def coroutine() -> str:
        return ""

    @gpu_context(0)
    def generator() -> Iterator[int]:
        yield 0

    class Service:
        @gpu_context(0)
        def method(self, text: str) -> int:
            return len(text)

    assert_type(await coroutine(), str)
    assert_type(generator(), Iterator[int])
    assert_type(Service().method("a"), int)


async def blocks_yield_their_types() -> None:
    with gpu_context(0) as gpu, borrow_gpu() as borrowed, threadctx.watch() as watching:
        assert_type(gpu.device, "int | None")
        assert_type(borrowed, Binding)
        assert_type(watching.strays[0].device, int)
    async with gpu_context(0) as gpu, borrow_gpu() as borrowed:
        assert_type((gpu, borrowed), tuple[Binding, Binding])


def a_loader_gives_its_model() -> None:
    @load_once
    def model() -> list[int]:
        return []

    assert_type(model(), list[int])
    model.preload(["cuda0"])
    model.reload()
    model.unload()


def executors_check_arguments_and_give_results() -> None:
    with threadctx.GpuThreadPoolExecutor() as threads:
        assert_type(threads.submit(length, "a"), Future[int])
        assert_type(threads.map(length, ["a"]), Iterator[int])
        threads.submit(length, 1)  # type: ignore[arg-type]
    with threadctx.GpuProcessPoolExecutor() as processes:
        assert_type(processes.submit(length, "a"), Future[int])
        assert_type(processes.broadcast(length, "a"), list[Future[int]])
        processes.broadcast(length, 1)  # type: ignore[arg-type]


async def a_replica_pool_gives_its_callables_result(bare: ReplicaPool, most: int | None) -> None:
    with ReplicaPool(lambda: length) as pool:
        assert_type(pool("a"), int)
        assert_type(pool.submit("a"), Future[int])
        assert_type(await pool.acall("a"), int)
        assert_type(pool.map(["a"]), Iterator[int])
    assert_type(ReplicaPool(lambda: lengths)(["a"]), list[int])
    assert_type(ReplicaPool(lambda: lengths, max_batch_size=8)("a"), int)
    ReplicaPool(lambda: lengths, max_batch_size=most)
    assert_type(bare("a"), Any)


async def a_model_pool_gives_what_forward_returns(bare: ModelPool) -> None:
    class Module:
        def forward(self, x: int) -> float:
            return x

    with ModelPool(Module(), replay=True) as pool, pool.updating():
        assert_type(pool(1), float)
        assert_type(await pool.acall(1), float)
    assert_type(ModelPool(length)("a"), Any)  # torch.compile is typed as returning a function
    assert_type(bare(1), Any)
