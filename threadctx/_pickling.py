"""Puts a call in a pickle."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class ResultOf:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call
