from collections.abc import Mapping
from typing import Any, TypeVar

_Gpu = TypeVar("_Gpu")

def by_load(
    shares: Mapping[_Gpu, int], loads: Mapping[Any, float], tie_breaks: Mapping[_Gpu, float]
) -> list[_Gpu]: ...
