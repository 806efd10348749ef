"""Finds out whether a sticky CUDA error has left this process unable to use its GPU."""

from __future__ import annotations

from threadctx._driver import cuda_api
from threadctx._errors import STICKY, DriverError
from threadctx._gpus import health
from threadctx._scope.scope import Binding


def sticky_error(gpu: Binding, *, is_alone: bool = False, wait: bool = False) -> DriverError | None:
    """Makes no context. A caller that `is_alone` on the GPU sees an error sooner, and `wait` waits
    for all the work that has been queued. An error that was recorded for any other GPU counts too.
    """
    if not cuda_api.initialized_here():
        return None
    if health.failures and (known := health.lasting_error()):
        return known
    try:
        ref = gpu._ref.peek()
        if ref.index < 0 or not (ref.known_handle or cuda_api.primary_is_active(ref.index)):
            return None
        code = cuda_api.context_status(ref.known_handle or ref.handle or 0, is_alone, wait)
    except DriverError as error:
        code = error.code
    if code not in STICKY:
        return None
    cause = f"{STICKY[code]} (CUDA error {code})"
    text = f"This process cannot use its GPU after {cause}. Only a new process can."
    return DriverError(text, code, cuda_api.error_name(code), "cuCtxSynchronize")
