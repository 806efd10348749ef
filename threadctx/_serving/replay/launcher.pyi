from collections.abc import Iterable, Sequence
from typing import Any, final

from threadctx._driver.graphs import Graph
from threadctx._driver.streams import Stream

@final
class Launcher:
    def __init__(
        self,
        graph: Graph,
        after: Stream,
        inputs: Iterable[Any],
        outputs: Iterable[Any],
        rows: int = 1,
    ) -> None: ...
    def run(self, calls: list[tuple[int, Sequence[Any]]]) -> list[list[Any]]: ...

def wait_for(stream: Stream) -> None: ...
