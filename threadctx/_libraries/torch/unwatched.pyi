from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

def call_unwatched(function: Callable[..., _Result], /, *args: object) -> _Result: ...
