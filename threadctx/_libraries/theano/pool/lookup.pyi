from collections.abc import Callable, Hashable, Sequence
from typing import Any

from typing_extensions import disjoint_base

from threadctx._libraries.theano.graphs import Cell
from threadctx._libraries.theano.pool.recorder import Recording
from threadctx._serving.replay.cache import GraphCache
from threadctx._serving.replay.launcher import ArrayLauncher

@disjoint_base
class Replayable(ArrayLauncher):
    flag: Any
    state: list[tuple[Cell, Cell]]
    undo: list[tuple[Any, Any]]
    def run(self, arrays: list[Any]) -> list[Any] | None: ...  # type: ignore[override]

@disjoint_base
class Lookup:
    cache: GraphCache[Recording]
    fed: list[bool]
    hidden: list[Cell]
    state: list[Cell]
    shape_result: Callable[[Any], Any]
    is_stale: bool
    def __init__(
        self,
        cache: GraphCache[Recording],
        fed: list[bool],
        hidden: list[Cell],
        state: list[Cell],
        weights: list[tuple[Cell, Cell]],
    ) -> None: ...
    def key_of(self, args: Sequence[Any], hidden: list[Cell]) -> Hashable | None: ...
    def replay(self, args: Sequence[Any]) -> list[Any] | None: ...
