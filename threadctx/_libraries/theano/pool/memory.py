"""What to do when a GPU runs out of memory."""

from __future__ import annotations

import sys
import traceback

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


def cannot_serve(device: int, cause: BaseException) -> ThreadCtxError:
    return ThreadCtxError(
        f"cuda{device} cannot hold the pool's copy of the model ({cause}). Free memory there, "
        "or leave it out of `devices`."
    )


def release_frames(error: BaseException) -> None:
    """Drops the local variables of the calls that `error` has ended, and so their GPU memory."""
    traceback.clear_frames(error.__traceback__)
    if error.__cause__ is not None:
        release_frames(error.__cause__)
