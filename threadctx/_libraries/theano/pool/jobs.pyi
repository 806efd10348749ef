from collections.abc import Callable, Hashable, Sequence
from typing import Any, final

from typing_extensions import disjoint_base

from threadctx._libraries.theano.pool.replica import PrivateState, Replica

@final
class Job:
    number: int
    args: Sequence[Any]
    key: Hashable | None
    rows: int
    uses_replica: bool
    state: PrivateState | None
    finish: Callable[[Any], Any] | None
    whole: Callable[[Replica], Any] | None
    def __init__(self, number: int = -1, args: Sequence[Any] = ()) -> None: ...

def whole_job(run: Callable[[Replica], Any], *, uses_replica: bool = True) -> Job: ...

@disjoint_base
class Jobs:
    def __init__(self, functions: list[Any], joins: bool) -> None: ...
    def job(self, number: int, args: Sequence[Any]) -> Job: ...
    def run(self, replica: Replica, calls: Sequence[Job]) -> list[Any]: ...
