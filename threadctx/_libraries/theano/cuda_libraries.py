"""Finds CUDA's libraries for libgpuarray, which opens them by names that only the toolkit has."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError

_OLDEST_CUDA = 11


def in_nvidia_packages(pattern: str) -> list[Path]:
    return [path for entry in sys.path for path in sorted(Path(entry, "nvidia").glob(pattern))]


@cache
def load_all() -> None:
    major = int(cuda_api.describe_driver()[0].partition(".")[0])
    _load("libcuda.so", ["libcuda.so.1"])
    for name in ("libnvrtc.so", "libcublas.so"):
        # A driver runs the libraries of its own version of CUDA, and of older ones.
        versions = [f"{name}.{each}" for each in range(major, _OLDEST_CUDA - 1, -1)]
        packaged = [path for each in versions for path in in_nvidia_packages(f"*/lib/{each}*")]
        toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "lib64", name)
        _load(name, [*map(str, packaged), str(toolkit), *versions])


def _load(name: str, others: list[str]) -> None:
    """If none loads, libgpuarray says which it lacks."""
    for candidate in (name, *others):
        with suppress(OSError):
            ctypes.CDLL(candidate)
            return None if candidate == name else _load_alias(name, candidate)
    return None


def _load_alias(name: str, library: str) -> None:
    """dlopen knows a loaded library by its soname, and dlsym searches what that library needs."""
    with tempfile.TemporaryDirectory() as folder:
        needed, alias = Path(folder, "needed.so"), Path(folder, name)
        _link(needed, os.path.abspath(library) if os.sep in library else library)
        _link(alias, name, "-Wl,--no-as-needed", str(needed))
        ctypes.CDLL(str(alias))


def _link(output: Path, soname: str, *more: str) -> None:
    """Makes an empty library."""
    compiler = getattr(getattr(sys.modules.get("theano"), "config", None), "cxx", "") or "g++"
    naming = ["-Xlinker", "-soname", "-Xlinker", soname]
    command = [compiler, "-shared", "-nostdlib", *naming, *more, "-xc", os.devnull, "-o", output]
    try:
        subprocess.run(command, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise ThreadCtxError(
            f"pygpu cannot find {soname} by the name that it asks for, and {compiler} could not "
            "make an alias. Install g++, or put the CUDA toolkit on LD_LIBRARY_PATH."
        ) from error
