from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Final, TypeVar, final

from typing_extensions import disjoint_base

from threadctx._serving.locks import AccessSet

_Result = TypeVar("_Result")
_Value = TypeVar("_Value")

@final
class WithAccess:
    def __init__(self, function: Any, access: AccessSet) -> None: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

@disjoint_base
class AccessLock:
    access: Final[AccessSet]
    def prepare(self) -> None: ...
    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool: ...
    def release(self) -> None: ...
    def __enter__(self) -> bool: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

def call_with(
    variable: ContextVar[_Value],
    value: _Value,
    function: Callable[..., _Result],
    /,
    *args: Any,
    **kwargs: Any,
) -> _Result: ...
