"""The block in which a pool's variables change as one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

from threadctx._serving.locks import AccessSet, Update


class Updating(Update, ContextDecorator):
    """A context manager, and a decorator. `flush()` orders the block's GPU work before calls.

    `watch()` returns a function that says whether the model has changed since.
    """

    def __init__(
        self,
        access: AccessSet,
        flush: Callable[[], object],
        watch: Callable[[], Callable[[], bool]] = lambda: bool,
    ) -> None:
        super().__init__(access)
        self._flush, self._watch, self._watches = flush, watch, list[Callable[[], bool]]()

    def _recreate_cm(self) -> Updating:
        return Updating(self.access, self._flush, self._watch)

    def __enter__(self) -> None:
        super().__enter__()
        self._watches.append(self._watch())

    def has_changed(self) -> bool:
        return self._watches[-1]()

    def __exit__(self, *error: Any) -> None:
        try:
            self._flush()
        finally:
            super().__exit__(*error)
            self._watches.pop()
