from collections.abc import Callable
from typing import Any, TypeVar

from typing_extensions import disjoint_base

from threadctx._scope.scope import Binding

_Result = TypeVar("_Result")

@disjoint_base
class PausedScopes:
    def __init__(self, binding: Binding | None = None) -> None: ...
    def call(self, function: Callable[..., _Result], /, *args: Any) -> _Result: ...

def scopes_for_new_greenlet() -> PausedScopes | None: ...
def start_greenlet_scopes(first: PausedScopes) -> None: ...
def swap_greenlet_scopes(arriving: list[PausedScopes]) -> None: ...
