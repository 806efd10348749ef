"""Runs the manual's own examples, so that they can be timed."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any


def run_snippet(page: str, text: str) -> dict[str, Any]:
    """The globals of the example on `page` that has `text` in it."""
    blocks = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.S
    )
    (source,) = (block for block in blocks if text in block)
    exec(source, names := {"__name__": "snippet"})
    return names
