from collections.abc import Callable
from typing import Any, Final, final

from threadctx._serving.backend import Call
from threadctx._serving.locks import Job

@final
class Request(Job):
    def __init__(
        self,
        call: Call,
        future: object = None,
        schedule: Callable[..., object] | None = None,
        notify: Callable[[], object] | None = None,
    ) -> None: ...
    is_done: Final[bool]
    def result(self) -> Any: ...
