from collections.abc import Callable
from typing import Any, TypeVar

from threadctx._scope.scope import Binding

_Result = TypeVar("_Result")

def call_bound(
    binding: Binding,
    function: Callable[..., _Result],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Result: ...
def run_task(
    binding: Binding | None,
    function: Callable[..., _Result],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    submitters: object = None,
) -> _Result: ...
