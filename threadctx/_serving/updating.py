"""The block in which a pool's variables change as one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any

from threadctx._serving.locks import AccessSet, Update


class Updating(Update, ContextDecorator):
    """A context manager, and a decorator. `flush()` orders the block's GPU work before calls."""

    def __init__(self, access: AccessSet, flush: Callable[[], object]) -> None:
        super().__init__(access)
        self._flush = flush

    def _recreate_cm(self) -> Updating:
        return Updating(self.access, self._flush)

    def __exit__(self, *error: Any) -> None:
        try:
            self._flush()
        finally:
            super().__exit__(*error)
