"""The forms of a function's result, and whether two differ by no more than rounding."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from typing import Any

_STEPS = 16  # of the dtype's precision
_PART_OF_CHANGE = 0.01


def as_list(result: Any) -> list[Any]:
    if type(result) is dict:
        return list(result.values())
    return result if type(result) is list else [] if result is None else [result]


def shaper_for(function: Any) -> Callable[[Any], Any]:
    """The opposite of `as_list`."""
    keys = function.output_keys
    if function.return_none:
        return lambda outputs: None
    if keys is not None:
        return lambda outputs: dict(zip(keys, outputs))
    return operator.itemgetter(0) if function.unpack_single else list


def map_outputs(result: Any, convert: Callable[[Any], Any]) -> Any:
    if type(result) is dict:
        return {key: convert(value) for key, value in result.items()}
    return list(map(convert, result)) if type(result) is list else convert(result)


def unaliased(function: Any) -> Callable[..., Any]:
    """The function, with results that its next call leaves alone."""
    if not any(spec.borrow for spec in function.maker.outputs):
        return function  # type: ignore[no-any-return]
    return lambda *args, **kwargs: map_outputs(function(*args, **kwargs), copy.deepcopy)


def is_close(found: Any, expected: Any) -> bool:
    """Even the same kernels differ a little from run to run, if they add atomically."""
    import numpy as np

    found, expected = np.asarray(found), np.asarray(expected)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if found.dtype.kind != "f":
        return bool(np.array_equal(found, expected))
    step, scale = np.finfo(found.dtype).eps, np.abs(expected[np.isfinite(expected)]).max(initial=0)
    slack = _STEPS * float(step) * scale
    return bool(np.allclose(found, expected, rtol=0, atol=slack, equal_nan=True))


def changed_alike(before: list[Any], found: list[Any], expected: list[Any]) -> bool:
    """An optimiser magnifies the rounding of a gradient that is about 0, so a variable may differ
    by a small part of the whole change.
    """
    import numpy as np

    error = change = 0.0
    for arrays in zip(before, found, expected):
        old, new, right = map(np.asarray, arrays)
        is_float = right.dtype.kind == "f"
        if not is_close(new, right):
            error += np.square(new - right, dtype=float).sum() if is_float else np.inf
        change += np.nansum(np.square(right - old, dtype=float)) if is_float else 0
    return bool(error <= _PART_OF_CHANGE**2 * change and np.isfinite(error))
