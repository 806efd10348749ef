"""`predict` without Keras's own Python, for arrays that it would pass on unchanged."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

_KERAS_BATCH_SIZE = 32


class DirectPredict:
    """Whatever it does not recognise goes to Keras, which converts it or says what is wrong."""

    def __init__(self, model: Any) -> None:
        keras = sys.modules["keras"]
        self.array = sys.modules["numpy"].ndarray
        shapes = [tuple(shape) for shape in model._feed_input_shapes]
        is_plain = (
            type(model).predict is keras.Model.predict
            and not model.stateful
            and all(shape and shape[0] is None for shape in shapes)
            and not any(map(keras.backend.is_sparse, model._feed_inputs))
        )
        self._shapes = [shape[1:] for shape in shapes] if is_plain else []
        self.phase = (0,) if model._uses_dynamic_learning_phase() else ()

    def inputs_of(self, x: Any, batch_size: Any) -> list[Any] | None:
        """The arrays in `x`, if this can take them."""
        arrays = x if type(x) is list else [x]
        if len(arrays) != len(self._shapes) or not arrays:
            return None
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            return None
        for array, shape in zip(arrays, self._shapes):
            if type(array) is not self.array or array.ndim < 2:
                return None
            found = array.shape
            if not found[0] or found[0] != len(arrays[0]):
                return None
            if found[1:] != shape and not _fits(found[1:], shape):
                return None
        return arrays

    def is_one_batch(self, arrays: list[Any], batch_size: int | None) -> bool:
        return len(arrays[0]) <= (batch_size or _KERAS_BATCH_SIZE)

    def finish(self, rows: int, outputs: list[Any]) -> Any:
        for position, output in enumerate(outputs):
            if not output.ndim or len(output) != rows or not output.flags.c_contiguous:
                outputs[position] = _room_for(rows, output)
                outputs[position][...] = output
        return outputs[0] if len(outputs) == 1 else outputs

    def in_batches(
        self, call: Callable[..., list[Any]], arrays: list[Any], size: int | None
    ) -> Any:
        rows, size = len(arrays[0]), size or _KERAS_BATCH_SIZE
        outputs: list[Any] = []
        for start in range(0, rows, size):
            parts = call(*(array[start : start + size] for array in arrays), *self.phase)
            outputs = outputs or [_room_for(rows, part) for part in parts]
            for output, part in zip(outputs, parts):
                output[start : start + size] = part
        return outputs[0] if len(outputs) == 1 else outputs


def _fits(found: tuple[int, ...], shape: tuple[int | None, ...]) -> bool:
    return len(found) == len(shape) and all(b in (None, a) for a, b in zip(found, shape))


def _room_for(rows: int, part: Any) -> Any:
    return sys.modules["numpy"].zeros((rows, *part.shape[1:]), part.dtype)
