from collections.abc import Callable
from typing import Any, Final, final

@final
class ContextRef:
    def __init__(
        self, spelling: str | None = None, locate: Callable[[bool], ContextRef] | None = None
    ) -> None: ...
    index: Final[int]
    primary: Final[bool]
    owner: Final[Any]
    spelling: Final[str | None]
    handle: Final[int | None]
    known_handle: Final[int]
    on_cpu: Final[tuple[tuple[Any, object], ...]]
    def with_on_cpu(self, on_cpu: tuple[tuple[Any, object], ...]) -> ContextRef: ...
    def peek(self) -> ContextRef: ...

def for_device(index: int) -> ContextRef: ...
def for_context(handle: int, owner: object = None) -> ContextRef: ...
