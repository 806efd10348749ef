"""Three GPUs for tests with real kernels: the machine's own, or its one GPU split in three."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import threadctx
from support import cuda
from threadctx._driver import cuda_api
from threadctx._watch import cupti

_SOURCES = Path(__file__).parent


def is_split():
    return "THREADCTX_TEST_SPLIT_GPU" in os.environ


@functools.cache
def environment():
    """The variables that a test's process needs."""
    if is_split() or len(threadctx.devices()) >= 3:
        return {}
    folder = Path(_folder().name)

    def build(name, *arguments):
        subprocess.run(
            ["cc", "-w", "-shared", "-fPIC", "-o", folder / name, *arguments], check=True
        )

    # The real driver calls itself libcuda.so.1 too, so an empty library lends it another name.
    real = folder / "libcuda-real.so"
    build(real.name, "-xc", os.devnull, f"-Wl,-soname,{real.name}")
    link = "-Wl,-soname,libcuda.so.1,-Bsymbolic,--no-as-needed"
    build("libcuda.so.1", "-std=gnu11", _SOURCES / "driver.c", link, real)
    build("runtime.so", "-std=gnu11", _SOURCES / "runtime.c")
    for_watch = {}
    major = int(cuda_api.describe_driver()[0].partition(".")[0])
    if real_cupti := next(filter(os.path.isfile, cupti.candidates(major)), None):
        link = f"-Wl,--no-as-needed,-rpath,{os.path.dirname(real_cupti)}"
        build("cupti.so", _SOURCES / "cupti.c", link, real_cupti, folder / "libcuda.so.1")
        for_watch[cupti.VARIABLE] = str(folder / "cupti.so")
    real.unlink()
    real.symlink_to(_real_driver())
    (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return {
        "THREADCTX_TEST_SPLIT_GPU": "1",
        "LD_LIBRARY_PATH": ":".join(filter(None, [str(folder), os.getenv("LD_LIBRARY_PATH")])),
        "LD_PRELOAD": str(folder / "runtime.so"),
        **for_watch,
    }


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="split-gpu-")


def _real_driver():
    ctypes.CDLL("libcuda.so.1")
    mapped = Path("/proc/self/maps").read_text().split()
    return next(path for path in mapped if "/libcuda.so" in path)


def import_torch():
    import torch

    if is_split():
        torch.cuda._device_count_nvml = lambda: -1  # NVML knows the truth
    return torch


def cupy_device(cupy):
    """Where CuPy allocates. Its own runtime calls every part of the split GPU 0."""
    memory = cupy.cuda.Memory(8)
    return cuda.device_of(memory.ptr)
