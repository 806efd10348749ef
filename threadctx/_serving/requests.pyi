from collections.abc import Callable, Hashable
from typing import Any, Final, final

from typing_extensions import disjoint_base

from threadctx._serving.locks import Job

@disjoint_base
class Call:
    key: Hashable | None
    family: object
    bucket: int
    skip_reason: str | None
    rows: int
    max_rows: int
    uses_replica: bool
    is_raw: bool

@final
class Request(Job):
    def __init__(
        self,
        call: Call,
        future: object = None,
        schedule: Callable[..., object] | None = None,
        notify: Callable[[], object] | None = None,
    ) -> None: ...
    is_bulk: bool
    is_limited: bool
    value: Final[Any]
    is_done: Final[bool]
    def fold(self, items: list[Any]) -> list[Request]: ...
    def result(self) -> Any: ...
