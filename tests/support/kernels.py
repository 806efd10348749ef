"""CuPy kernels for the tests that need a real GPU."""

import cupy

SOURCE = r"""
extern "C" __global__ void slow_add(float *to, const float *from, float amount, long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
    to[threadIdx.x] = from[threadIdx.x] + amount;
}
"""
kernel = cupy.RawKernel(SOURCE, "slow_add")
LONG = 200_000_000  # about a tenth of a second


def slow_add(to, source, amount, cycles=LONG):
    """Reads `source` only after a long wait, so that a missing fence shows."""
    kernel((1,), (to.size,), (to, source, cupy.float32(amount), cupy.int64(cycles)))
    return to
