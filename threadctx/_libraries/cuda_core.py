"""cuda.core has a Device object for each thread, which refuses to work until set_current()."""

from __future__ import annotations

import sys
import threading
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from threadctx._driver import cuda_api
from threadctx._scope.adapter import NOT_STARTED, Adapter, device_name

_started = threading.local()  # has an attribute for each GPU that this thread has set current


class CudaCoreAdapter(Adapter):
    def _device_class(self) -> Any:
        # Before version 0.5 everything was in cuda.core.experimental.
        home = sys.modules.get("cuda.core.experimental")
        return getattr(self.library, "Device", None) or getattr(home, "Device", None)

    def as_target(self, thing: Any) -> int | None:
        return int(thing.device_id) if isinstance(thing, self._device_class() or ()) else None

    def scope_for(self, binding: Any) -> Any:
        # In another context, set_current() would create the primary one, and work in that.
        return super().scope_for(binding) if binding._ref.primary else None

    def scope(self, device: int) -> AbstractContextManager[object]:
        if str(device) not in vars(_started) and (device_class := self._device_class()):
            device_class(device).set_current()
            vars(_started)[str(device)] = True
        return nullcontext()

    def describe(self) -> str:
        if not cuda_api.initialized_here():
            return NOT_STARTED
        return device_name(self._device_class()().device_id)
