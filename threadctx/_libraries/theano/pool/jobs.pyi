from collections.abc import Callable, Sequence
from typing import Any, Final, final

from typing_extensions import disjoint_base

from threadctx._libraries.theano.pool.lookup import Lookup
from threadctx._libraries.theano.pool.replica import PrivateState, Replica
from threadctx._serving.locks import ChangeTracker
from threadctx._serving.requests import Call

@final
class Job(Call):
    number: int
    args: Sequence[Any]
    state: PrivateState | None
    finish: Callable[[Any], Any] | None
    whole: Callable[[Replica], Any] | None
    given: tuple[tuple[Any, ...], dict[str, Any]] | None
    def __init__(self, number: int = -1, args: Sequence[Any] = ()) -> None: ...

@disjoint_base
class QuickReplica:
    quick: Sequence[Lookup | None]
    reseeded: ChangeTracker
    counts: dict[str | None, int]
    reason: str | None
    occupant: PrivateState | None
    has_state: bool

def whole_job(run: Callable[[Replica], Any], *, uses_replica: bool = True) -> Job: ...

@disjoint_base
class Jobs:
    max_rows: Final[int]
    model: Any
    outputs: Any
    run_outdated: Callable[..., Any]
    def __init__(self, functions: list[Any], max_rows: int) -> None: ...
    def job_or_else(
        self,
        number: int,
        takes_list: bool,
        otherwise: Callable[..., Job],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Job: ...
    def job(self, number: int, args: Sequence[Any]) -> Job: ...
    def run(self, replica: Replica, calls: Sequence[Job]) -> list[Any]: ...
