from collections.abc import Hashable, Sequence
from typing import Any, Final, final

@final
class TorchCall:
    def __init__(self, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    spec: Final[Any]
    key: Final[Hashable | None]
    layout: Final[Hashable | None]
    home: Final[Any]
    stream: Final[Any]
    autocast: Final[Any]
    leaves: Final[list[Any]]
    rows: Final[int]
    skip_reason: Final[str | None]
    is_mixed: Final[bool]
    uses_replica: Final[bool]

def replay_from_host(
    launcher: Any, calls: Sequence[TorchCall], spec: Any, dtypes: list[Any]
) -> list[Any]: ...
