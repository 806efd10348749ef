"""What to do when a GPU runs out of memory."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from threadctx._errors import DriverError, ThreadCtxError
from threadctx._serving.replay.cache import NotRecorded


def gpu_refusals() -> tuple[type[Exception], ...]:
    """The errors by which a GPU turns work down, as it does when it is full."""
    pygpu = sys.modules.get("pygpu")
    return MemoryError, DriverError, *([pygpu.gpuarray.GpuArrayException] if pygpu else [])


def failures() -> tuple[type[Exception], ...]:
    """What comes of a lack of memory, or of zeros read in a capture. Others pass through."""
    from_ops = ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError
    return NotRecorded, *gpu_refusals(), *from_ops


@contextmanager
def naming_a_full_gpu(device: int | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        release_frames(error)  # they hold what was made so far
        if device is None or not isinstance(error, gpu_refusals()):
            raise
        raise ThreadCtxError(
            f"cuda{device} cannot hold the pool's copy of the model ({error}). Free memory there, "
            "or leave it out of `devices`."
        ) from error


def release_frames(error: BaseException) -> None:
    """Drops the local variables of the calls that `error` has ended, and so their GPU memory."""
    traceback.clear_frames(error.__traceback__)
    if error.__cause__ is not None:
        release_frames(error.__cause__)
