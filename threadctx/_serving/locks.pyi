from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, Final, TypeVar, final

from typing_extensions import disjoint_base

_Result = TypeVar("_Result")

current_update: ContextVar[LockRequest | None]
called_by_pool: ContextVar[bool]

@final
class Keys:
    def __init__(self, objects: Iterable[object]) -> None: ...
    objects: Final[tuple[Any, ...]]

@final
class AccessSet:
    def __init__(
        self,
        reads: Iterable[object] = (),
        changes: Iterable[object] = (),
        scratch: Iterable[object] = (),
        *,
        for_pool: bool = False,
        overwrites: bool = False,
        goes_first: bool = False,
        exclusive: bool = False,
    ) -> None: ...
    reads: Final[Keys]
    changes: Final[Keys]
    scratch: Final[Keys]

@disjoint_base
class Resource:
    holder: int

@disjoint_base
class Job:
    options: list[Resource] | None

@final
class LockRequest: ...

@final
class ChangeTracker:
    def __init__(self, variables: Iterable[object]) -> None: ...
    any: Final[bool]
    def catch_up(self, refresh: Callable[[Any], object]) -> None: ...
    def clear(self) -> None: ...
    def close(self) -> None: ...

@disjoint_base
class Update:
    def __init__(self, access: AccessSet) -> None: ...
    access: Final[AccessSet]
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
    def has_changed(self) -> bool: ...

def call_with_access(
    access: AccessSet, function: Callable[..., _Result], /, *args: Any, **kwargs: Any
) -> _Result: ...
def call_if_free(access: AccessSet, function: Callable[[], object], /) -> bool: ...
def is_inside_update() -> bool: ...
def wait_unless_endless(job: Job, wait: Callable[[float], object]) -> bool: ...
