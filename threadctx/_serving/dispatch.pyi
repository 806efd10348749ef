from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final, final

from threadctx._serving.back_end import BackEnd, Call

@final
class Slot:
    replica: Any

@final
class Request:
    is_done: Final[bool]
    def result(self) -> Any: ...

@final
class Dispatcher:
    def __init__(
        self, back_end: BackEnd, most_rows: int | None, most_waiting: int | None
    ) -> None: ...
    slots: Final[list[Slot]]
    is_closed: Final[bool]
    def add(self, replica: Any) -> None: ...
    def call(self, call: Call) -> Any: ...
    def call_lazily(
        self,
        function: Callable[..., Any],
        prepare: Callable[..., Call],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any: ...
    def submit(
        self,
        call: Call,
        future: Future[Any] | None = None,
        schedule: Callable[..., object] | None = None,
        notify: Callable[[], object] | None = None,
        is_limited: bool = True,
    ) -> Request: ...
    def withdraw(self, request: Request, *unused: object) -> None: ...
    def with_slot(self, slot: Slot, function: Callable[..., Any], *args: Any) -> Any: ...
    def swap(self, replicas: list[Any]) -> None: ...
    def close(self, wait: bool) -> None: ...
    def stats(self) -> dict[str, Any]: ...
