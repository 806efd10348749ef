from collections.abc import Callable
from typing import Any, final

from threadctx._libraries.theano.pool.jobs import Job

@final
class DirectPredict:
    def __init__(
        self, model: Any, predict: Callable[..., Any], make_job: Callable[..., Job], is_plain: bool
    ) -> None: ...
    def job(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Job: ...
