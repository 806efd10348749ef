"""Keeps up the scopes that opened before TensorFlow started, while its numbering could change.

TensorFlow holds each thread's device as a name, which no other thread can replace. But each op
first reads its context's `_thread_local_data`, so the thread can be caught there.
"""

from __future__ import annotations

from _thread import get_ident
from collections.abc import Callable
from typing import Any

from threadctx._locks import ForkSafeLock


class EarlyThreads:
    """The threads whose device was named before the start. It costs nothing once none is wrong."""

    def __init__(self, name_of: Callable[[Any], str], select: Callable[[Any, Any], None]) -> None:
        self._name_of, self._select = name_of, select
        self.named: dict[int, tuple[Any, str]] = {}  # a thread -> its scope's device, and the name
        self._lock = ForkSafeLock()

    def add(self, context: Any, device: Any, name: str) -> None:
        with self._lock:
            self.named[get_ident()] = device, name
            if not isinstance(data := context._thread_local_data, _Watched):
                context._thread_local_data = _Watched(data, context, self)

    def catch_up(self, context: Any) -> None:
        is_final = context._initialized
        if own := self.named.get(get_ident()):
            self._select(context, own[0])
        if not is_final:
            return
        with self._lock:
            data = context._thread_local_data
            if isinstance(data, _Watched) and all(
                self._name_of(device) == name for device, name in self.named.copy().values()
            ):
                context._thread_local_data = data._data


class _Watched:
    def __init__(self, data: Any, context: Any, threads: EarlyThreads) -> None:
        vars(self).update(_data=data, _context=context, _threads=threads)

    def __getattr__(self, name: str) -> Any:
        # The op that starts TensorFlow may read its device just before.
        if self._context._initialized or name == "device_name":
            self._threads.catch_up(self._context)
        return getattr(self._data, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._data, name, value)
