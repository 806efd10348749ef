"""Numba follows the driver's context. It needs no help.

Its `cuda.close()` empties the thread's context stack, so leaving a scope after that warns.
"""

from threadctx._driver import cuda_api
from threadctx._scope.adapter import NOT_STARTED, Adapter, device_name


class NumbaAdapter(Adapter):
    follows_context = True

    def describe(self) -> str:
        if not cuda_api.initialized_here():
            return NOT_STARTED
        # Numba has no getter that creates no context. It takes the current one, or else GPU 0.
        return device_name(cuda_api.get_device() or 0)
