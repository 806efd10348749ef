"""Simulated faults: a call that fails once, and GPUs that give no process a context."""

import os
import tempfile
from pathlib import Path

from threadctx._gpus import health
from threadctx.testing import inject_error

CALLS = [  # a worker makes the first four only as it starts
    *("cuInit", "cuDeviceGetCount", "cuDeviceGetUuid", "cuDevicePrimaryCtxRetain", "cuCtxGetId"),
    *("cuDevicePrimaryCtxGetState", "cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent"),
    *("cuEventCreate", "cuEventDestroy", "cuCtxSynchronize"),
]
_armed = []


def arm(call, after):
    while _armed:
        _armed.pop().__exit__(None, None, None)
    _armed.append(inject_error(call, 999, after=after))
    _armed[-1].__enter__()


def _file(gpu):
    if "THREADCTX_SIMULATED_FAULTS" not in os.environ:
        folder = tempfile.mkdtemp(dir=os.environ["THREADCTX_CLAIMS_DIR"])
        os.environ["THREADCTX_SIMULATED_FAULTS"] = folder
    return Path(os.environ["THREADCTX_SIMULATED_FAULTS"], str(gpu))


def break_gpus(*gpus):
    health.FIRST_DELAY, health.MAX_DELAY = 0.2, 0.8
    for gpu in gpus:
        _file(gpu).touch()


def mend_gpus(*gpus):
    for gpu in gpus:
        _file(gpu).unlink()
