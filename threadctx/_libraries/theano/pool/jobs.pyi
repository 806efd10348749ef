from collections.abc import Callable, Hashable, Sequence
from typing import Any, Final, final

from typing_extensions import disjoint_base

from threadctx._libraries.theano.graphs import Cell
from threadctx._libraries.theano.pool.mirror import Mirror
from threadctx._libraries.theano.pool.recorder import Recording
from threadctx._libraries.theano.pool.replayer import Replayer
from threadctx._libraries.theano.pool.replica import Replica, Session
from threadctx._serving.locks import ChangeTracker
from threadctx._serving.replay.policy import Purpose
from threadctx._serving.requests import Call

@final
class Job(Call):
    number: int
    args: Sequence[Any]
    session: Session | None
    finish: Callable[[Any], Any] | None
    whole: Callable[[Replica], Any] | None
    given: tuple[tuple[Any, ...], dict[str, Any]] | None
    def __init__(
        self, number: int = -1, args: Sequence[Any] = (), session: Session | None = None
    ) -> None: ...

def whole_job(run: Callable[[Replica], Any], *, uses_replica: bool = True) -> Job: ...

@disjoint_base
class Jobs:
    max_rows: Final[int]
    model: Any
    outputs: Any
    run_outdated: Callable[..., Any]
    def __init__(self, functions: list[Any], max_rows: int) -> None: ...
    def job(self, number: int, args: Sequence[Any]) -> Job: ...
    def run(self, replica: Replica, calls: Sequence[Job]) -> list[Any]: ...

@disjoint_base
class QuickReplica:
    replayers: list[Replayer | None]
    mirror: Mirror | None
    reseeded: ChangeTracker
    counts: dict[str | None, int]
    reason: str | None
    occupant: Session | None
    has_state: bool
    def call(
        self,
        number: int,
        args: Sequence[Any],
        session: Session | None = None,
        kwargs: dict[str, Any] | None = None,
        purpose: Purpose = ...,
    ) -> Any: ...

@disjoint_base
class Lookup:
    fed: list[bool]
    hidden: list[Cell]
    state: list[Cell]
    weights: list[tuple[Cell, Cell]]
    shape_result: Callable[[Any], Any]
    def __init__(self, recordings: dict[Hashable, Recording]) -> None: ...
    def key_of(self, args: Sequence[Any], hidden: list[Cell]) -> Hashable | None: ...
    def replay(self, args: Sequence[Any]) -> list[Any] | None: ...
    def launch(self, recording: Recording, args: Sequence[Any]) -> list[Any] | None: ...

def all_same(pairs: list[tuple[Cell, Cell]]) -> bool: ...
