"""Workers bind to the visible GPUs, move data through them, and say where it was."""

from __future__ import annotations

import ctypes
import os
import sys
import threading

from threadctx import GpuThreadPoolExecutor, ThreadCtxError, devices, report

SIZE = 1 << 20
DEVICE_OF_POINTER = 9


def call(name: str, *arguments: object) -> None:
    """ctypes stands in for your GPU library here, so that the demo needs none."""
    code = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    if code:
        raise RuntimeError(f"{name} failed with CUDA error {code}")


def round_trip(together: threading.Barrier) -> str:
    together.wait()  # so that each worker takes one task
    sent, received = os.urandom(SIZE), ctypes.create_string_buffer(SIZE)
    memory, device, size = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_size_t(SIZE)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    call("cuMemcpyHtoD_v2", memory, sent, size)
    call("cuMemcpyDtoH_v2", received, memory, size)
    call("cuPointerGetAttribute", ctypes.byref(device), DEVICE_OF_POINTER, memory)
    call("cuMemFree_v2", memory)
    if received.raw != sent:
        raise RuntimeError("the data came back changed")
    return f"{threading.current_thread().name} moved 1 MiB through cuda{device.value} and back"


def main() -> None:
    if report()["simulator"]:
        print("These GPUs are simulated.")
    for gpu in devices():
        print(f"cuda{gpu.index}: {gpu.name}, {gpu.uuid}")
    workers = 2 * len(devices()) or 1
    with GpuThreadPoolExecutor(workers, "worker", devices="all") as pool:
        together = threading.Barrier(workers, timeout=60)
        print(*sorted(pool.map(round_trip, [together] * workers)), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except ThreadCtxError as error:
        sys.exit(str(error))
