from collections.abc import Iterable
from typing import Any, Final

from typing_extensions import disjoint_base

from threadctx._driver.graphs import Graph
from threadctx._driver.streams import Stream

@disjoint_base
class Launcher:
    def __init__(self, graph: Graph, after: Stream) -> None: ...
    last_used: Final[int]

@disjoint_base
class ArrayLauncher(Launcher):
    def __init__(
        self, graph: Graph, after: Stream, inputs: Iterable[Any], outputs: Iterable[Any]
    ) -> None: ...
    def run(self, arrays: list[Any]) -> list[Any]: ...

def launches() -> int: ...
def wait_for(stream: Stream) -> None: ...
