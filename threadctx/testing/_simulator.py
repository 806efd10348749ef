"""Starting processes on the simulated driver, and steering it from inside one."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError

MAX_GPUS = 8
DRIVERS = ("11.4", "12.0", "12.4", "13.0")
_LIBRARIES = os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib")


def simulated_env(
    gpus: int = 1, env: Mapping[str, str] | None = None, *, driver: str | float = DRIVERS[-1]
) -> dict[str, str]:
    """A copy of `env`, or of os.environ, in which a new process finds `gpus` simulated GPUs.

    `driver` is the CUDA version whose calls it has: 11.4, 12.0, 12.4 or 13.0.

    For example:

        subprocess.run(["python", "app.py"], env=simulated_env(4))
    """
    if isinstance(gpus, bool) or not isinstance(gpus, int) or not 0 <= gpus <= MAX_GPUS:
        raise ValueError(f"The simulator has 0 to {MAX_GPUS} GPUs, not {gpus!r}.")
    version = str(driver).strip()
    if (version := version if "." in version else f"{version}.0") not in DRIVERS:
        raise ValueError(f"The simulator can be CUDA {', '.join(DRIVERS)}, but not {driver!r}.")
    if not set(_LIBRARIES).isdisjoint(":;"):
        raise ThreadCtxError(
            f"LD_LIBRARY_PATH cannot hold {_LIBRARIES!r}. Install threadctx in a folder whose "
            "path has no colon or semicolon."
        )
    result = dict(os.environ if env is None else env)
    paths = result.get("LD_LIBRARY_PATH", "").split(":")
    others = [path for path in paths if path and _LIBRARIES not in (path, os.path.dirname(path))]
    older = [f"{_LIBRARIES}/cuda-{version}"] if version != DRIVERS[-1] else []
    result["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys([*older, _LIBRARIES, *others]))
    result["THREADCTX_SIMULATED_GPUS"] = str(gpus)
    return result


class InjectedError:
    """`.raised` is how many calls failed; it is known once the block has ended."""

    raised = 0


@contextmanager
def inject_error(
    call: str, code: int, *, after: int = 0, times: int = 1
) -> Iterator[InjectedError]:
    """In this block the driver function `call` fails `times` times, after `after` successes.

    For example:

        with inject_error("cuMemAlloc", 2):  # out of memory
            work()
    """
    if not cuda_api.describe_driver()[1]:
        raise ThreadCtxError(
            "Errors can be injected only on the simulator. Run this under `threadctx simulate`."
        )
    simulator = ctypes.CDLL("libcuda.so.1")
    if not any(hasattr(simulator, name) for name in (call, f"{call}_v2")):
        raise ValueError(f"The simulator has no call {call!r}. Give a name such as 'cuMemAlloc'.")
    if code <= 0 or after < 0 or times < 1:
        raise ValueError("`code` and `times` must be 1 or more, and `after` 0 or more.")
    ticket = simulator.threadctx_sim_inject(call.encode(), code, after, times)
    if ticket < 0:
        raise ThreadCtxError("Too many errors are being injected at once. Nest fewer blocks.")
    injected = InjectedError()
    try:
        yield injected
    finally:
        injected.raised = times - simulator.threadctx_sim_withdraw(ticket)
