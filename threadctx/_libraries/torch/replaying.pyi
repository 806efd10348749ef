from collections.abc import Hashable, Sequence
from typing import Any, Final, final

from typing_extensions import disjoint_base

from threadctx._libraries.torch.arguments import TorchCall
from threadctx._libraries.torch.guards import Guards
from threadctx._serving.replay.launcher import Launcher

@final
class Port:
    address: Final[int]
    def __init__(self, tensor: Any, address: int, rows: int, padding: bytes | None) -> None: ...

@disjoint_base
class LaneLock:
    def call(self, function: Any, /, *args: Any) -> Any: ...

@disjoint_base
class Recording(Launcher):
    lane: Any
    size: int
    spec: Any
    inputs: list[Port]
    outputs: list[Port]
    def run(self, calls: Sequence[TorchCall]) -> list[list[Any]]: ...

@disjoint_base
class Plan:
    length: int
    size: int
    row_counts: set[int]
    cuts: list[tuple[int, ...]] | None
    recordings: list[Any]
    def takes(self, calls: Sequence[TorchCall]) -> bool: ...

@disjoint_base
class Replayer:
    routes: dict[Hashable, Any]
    guards: Guards
    counts: Final[dict[str | None, int]]
    running: Final[int]
    def count(self, reason: str | None, calls: int) -> None: ...
    def quick(self, calls: Sequence[TorchCall]) -> list[Any] | None: ...
    def replay(self, plan: Plan, calls: Sequence[TorchCall]) -> list[Any] | None: ...

def cut(tensor: Any, axes: Sequence[int], call: TorchCall) -> Any: ...
