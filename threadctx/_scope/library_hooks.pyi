from collections.abc import Callable
from typing import Any, final

from typing_extensions import disjoint_base

@disjoint_base
class LibraryHook:
    source: object

@final
class Exchange(LibraryHook):
    def __init__(
        self,
        active: Callable[[], bool],
        swap: Callable[[Any], Any],
        restore: Callable[[Any], object],
        value: object,
    ) -> None: ...

@final
class Flags(LibraryHook):
    def __init__(self, local: object, find: Callable[[], list[bool]], device: int) -> None: ...

@final
class WithBlock(LibraryHook):
    def __init__(
        self,
        make: Callable[[], Any],
        blame: Callable[[str, Exception], Exception],
        own_choice: Callable[[], Any] | None = None,
    ) -> None: ...
