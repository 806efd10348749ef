from collections.abc import Callable
from typing import Final, final

from threadctx._driver.streams import Stream

def are_supported() -> bool: ...

@final
class Graph:
    def __init__(
        self, stream: Stream, work: Callable[[], object], *, small_kernels_first: bool = False
    ) -> None: ...
    size: Final[int]

@final
class PinnedMemory:
    def __init__(self, stream: Stream, size: int) -> None: ...
    size: Final[int]
    start: Final[int]
