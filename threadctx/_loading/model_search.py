"""Finds the GPUs that a loaded model is on, whatever the loader has wrapped it in."""

from __future__ import annotations

import gc
import logging
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, ModuleType

from threadctx._scope import registry

_MAX_OBJECTS = 100_000  # a model may come with a large index, which is searched no further
_MAX_NESTING = 8
# These hold nothing, or lead to the rest of the program.
_NOT_PARTS = (str, bytes, int, float, type, ModuleType, CodeType, FrameType, logging.Logger)


def gpus_holding(model: object, *, skipping: type) -> set[int]:
    """It looks into containers, attributes, bound methods and closures, nearest first."""
    libraries, gpus = registry.active(), set[int]()
    seen: dict[int, object] = {}
    level = [model] if libraries else []
    for _ in range(_MAX_NESTING):
        parts: list[object] = []
        for thing in level[: max(_MAX_OBJECTS - len(seen), 0)]:
            if id(thing) in seen or issubclass(type(thing), (*_NOT_PARTS, skipping)):
                continue
            seen[id(thing)] = thing
            found = None
            with suppress(Exception):  # a subclass of an array may refuse every question
                answers = (library.gpus_holding(thing) for library in libraries)
                found = next((each for each in answers if each is not None), None)
            if found is not None:
                gpus.update(found)
            elif type(thing) is FunctionType:  # its globals are not part of it
                parts += [*(thing.__closure__ or ()), *(thing.__defaults__ or ())]
            else:
                parts += gc.get_referents(thing)
        level = [part for part in parts if not issubclass(type(part), _NOT_PARTS)]
    return gpus
