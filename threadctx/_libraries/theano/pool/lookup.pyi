from collections.abc import Hashable, Sequence
from typing import Any

from typing_extensions import disjoint_base

from threadctx._libraries.theano.graphs import Cell
from threadctx._libraries.theano.pool.recorder import Recording
from threadctx._serving.replay.cache import GraphCache

@disjoint_base
class Lookup:
    cache: GraphCache[Recording]
    fed: list[bool]
    hidden: list[Cell]
    state: list[Cell]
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
