from collections.abc import Hashable, Sequence
from typing import Any

def recording_key(
    array_type: type, args: Sequence[Any], fed: list[bool], hidden: list[Any], state: list[Any]
) -> Hashable | None: ...
def all_same(pairs: list[tuple[list[Any], list[Any]]]) -> bool: ...
