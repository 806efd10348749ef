from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Final, final

from threadctx._serving.requests import Call

@final
class Kind:
    limits: list[tuple[int, Any]]
    largest: int
    sightings: int
    is_watched: bool
    is_stateless: bool

@final
class Layout:
    pads: Final[tuple[Any, ...]]
    padding_reason: str | None
    shortest: int
    sightings: int

@final
class TorchCall(Call):
    args: Final[Any]
    kwargs: Final[Any]
    spec: Final[Any]
    home: Final[Any]
    stream: Final[Any]
    settings: Final[tuple[Any, ...]]
    modes: Final[list[Any] | None]
    locals: Final[list[tuple[Any, dict[str, Any]]] | None]
    kind: Final[Kind]
    layout: Final[Layout]
    length: Final[int]
    is_mixed: Final[bool]
    is_item: Final[bool]
    warmed: list[object]
    def tensors(self) -> list[Any]: ...
    def with_tensors(self, tensors: list[Any], length: int) -> TorchCall: ...
    def is_in_range(self) -> bool: ...

@final
class Describer:
    variables: list[ContextVar[Any]]
    locals: list[Any]
    def __init__(self, device_type: str, pad: Any, max_rows: int, is_fine: bool) -> None: ...
    def describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchCall: ...
    def raw(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchCall: ...
    def items(
        self, raws: Iterable[TorchCall], names: Sequence[str] | None, rows: Iterable[Any]
    ) -> Iterator[TorchCall]: ...
    def has_state(self) -> bool: ...
    def bucket_for(self, length: int) -> int: ...
    def max_rows_for(self, layout: Layout, bucket: int) -> int: ...
