"""A kernel that fills one block of the GPU: one thread, and eight workers."""

from __future__ import annotations

from collections.abc import Callable

from measure import interleave, per_second, target

from threadctx import GpuThreadPoolExecutor

TASKS = 160
NARROW = r"""
extern "C" __global__ void narrow(float *out, float seed) {
    float x = seed + threadIdx.x;
    for (int i = 0; i < 1500000; i++) x = x * 0.999999f + 0.5f;
    out[threadIdx.x] = x;
}
"""


def compare(library: str, task: Callable[[int], float]) -> float:
    expected = [task(number) for number in range(TASKS)]

    def rate(apply: Callable[..., object]) -> Callable[[], float]:
        def work() -> None:
            if list(apply(task, range(TASKS))) != expected:
                raise AssertionError("the results differ from one thread's")

        return lambda: per_second(TASKS, work)

    with GpuThreadPoolExecutor(8) as shared, GpuThreadPoolExecutor(8, private_streams=True) as own:
        cases = {"one thread": map, "8 workers": shared.map, "8 private streams": own.map}
        rates = interleave(
            {f"{library}, {name}": rate(way) for name, way in cases.items()}, "/s", 5
        )
    return rates[f"{library}, 8 private streams"].median / rates[f"{library}, one thread"].median


def main() -> None:
    import cupy
    import torch

    kernel = cupy.RawKernel(NARROW, "narrow")

    def with_cupy(number: int) -> float:
        out = cupy.empty(128, "float32")
        kernel((1,), (128,), (out, cupy.float32(number)))
        cupy.cuda.get_current_stream().synchronize()  # a copy that waits would stall the others
        return float(out[0])

    def with_torch(number: int) -> float:
        out = torch.full((128,), float(number), device="cuda")
        torch.cuda._sleep(6_000_000)
        out *= 2
        torch.cuda.current_stream().synchronize()
        return float(out[0])

    target("CuPy, private streams / one thread", compare("CuPy", with_cupy), at_least=7)
    print(f"  PyTorch, private streams / one thread = {compare('PyTorch', with_torch):.3f}")
