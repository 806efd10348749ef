from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, final

from threadctx._target import Target

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")

@final
class Binding:
    @property
    def _target(self) -> Target: ...
    @property
    def device(self) -> int | None: ...
    @property
    def handle(self) -> int | None: ...
    def __enter__(self) -> Binding: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
    def __call__(self, function: _Function) -> _Function: ...
    def __copy__(self) -> Binding: ...
    def __deepcopy__(self, memo: object) -> Binding: ...

def connect(
    *,
    parse: Callable[[object], Target],
    decorator: Callable[[Binding, Any], Any],
    prefer: Callable[[int | None], Target | None],
    on_task_error: Callable[[BaseException], None],
) -> None: ...
def gpu_context(target: object) -> Binding: ...
def current_binding() -> Binding | None: ...
def bind_for_good(binding: Binding) -> None: ...
def call_bound(
    binding: Binding,
    function: Callable[..., _Result],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Result: ...
def resume_bound(
    binding: Binding, held: list[Binding], resume: Callable[[Any], _Result], value: object
) -> _Result: ...
def run_task(
    binding: Binding | None,
    function: Callable[..., _Result],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Result: ...
