"""Picks the user's own line, or the shared library, out of a thread's stack."""

from __future__ import annotations

import functools
import glob
import json
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from enum import IntEnum
from traceback import FrameSummary, format_list
from typing import NamedTuple

from threadctx._driver import cuda_api
from threadctx._watch import listener, thread_names

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_SCRIPTS = sysconfig.get_path("scripts") + os.sep
# These carry a call, or start a thread, for somebody else.
_GO_BETWEENS = re.compile(r"lib(cuda|cudart|cupti|c|pthread|[at]san)[-.]|listener\.cpython")


class _Author(IntEnum):
    """Whose a frame is, from the most to the least worth naming."""

    USER = 0
    UNSAVED = 1  # `python -c`, the prompt, or generated code
    LIBRARY = 2
    PYTHON = 3
    THREADCTX = 4


class Sighting(NamedTuple):
    """A thread at the moment that it made a context, started CUDA, or was refused that."""

    device: int  # negative if it made no context
    nanoseconds: int  # as time.monotonic_ns()
    process: int
    thread: int
    kernels_name: str  # of the thread, with a character for each byte
    python_stack: list[tuple[str, int, str]]  # file, line and function, from the innermost
    native_stack: list[int]  # return addresses, likewise


class Culprit(NamedTuple):
    description: str
    thread: str
    stack: list[FrameSummary]  # the user's own line and then its callers
    library: str | None  # for a native thread


def read(event: bytes) -> Sighting:
    return Sighting(*json.loads(event))


def culprit_of(seen: Sighting) -> Culprit:
    kernels_name = os.fsdecode(seen.kernels_name.encode("latin-1"))
    thread = thread_names.name_of(seen.thread, seen.process) or kernels_name
    who = f"thread {thread!r} of process {seen.process}"
    frames = [
        FrameSummary(*frame)
        for frame in seen.python_stack
        if not frame[0].startswith("<frozen importlib")
    ]
    if not frames:
        libraries = _libraries(seen.native_stack)
        places = [f"{file}, in {name}" if name else file for file, name in libraries.items()]
        text = "\n  ".join([f"native {who}, in:", *(places or ["a library that left no trace"])])
        return Culprit(text, thread, [], next(iter(libraries), None))
    authors = _authors(frames)
    best = min(authors)
    own = authors.index(best)
    # What lies beyond the user's outermost line is a test runner, a pool or a launcher.
    last = max(n for n, author in enumerate(authors) if author <= max(best, _Author.UNSAVED))
    callers = [frames[n] for n in range(own + 1, last + 1) if authors[n] < _Author.PYTHON]
    parts = [
        (f"{who}, at:", [frames[own]]),
        ("which called:", frames[:own][::-1]),
        ("and was called from:", callers),
    ]
    text = "".join(f"{title}\n{''.join(format_list(part))}" for title, part in parts if part)
    return Culprit(text.rstrip("\n"), thread, [frames[own], *callers], None)


def starter_of_cuda() -> str | None:
    return culprit_of(read(event)).description if (event := listener.start_of_cuda()) else None


def _libraries(native_stack: list[int]) -> dict[str, str]:
    """Each, from the innermost, with the first of its functions that has a name."""
    libraries: dict[str, str] = {}
    for address in native_stack:
        file, function = map(os.fsdecode, listener.locate(address))
        if file and not _GO_BETWEENS.match(os.path.basename(file)):
            libraries[file] = libraries.get(file) or function
    return libraries


def _authors(frames: Sequence[FrameSummary]) -> list[_Author]:
    folders = map(os.path.abspath, sys.path[1:])  # the first holds the script
    installed = tuple(os.path.join(folder, "") for folder in folders if _has_packages(folder))
    authors = [_author(frame.filename, installed) for frame in frames]
    if authors[-1] == _Author.UNSAVED and "/multiprocessing/" in frames[-2:][0].filename:
        authors[-1] = _Author.PYTHON  # the command with which it starts a child
    return authors


@functools.cache
def _has_packages(folder: str) -> bool:
    return bool(glob.glob(os.path.join(glob.escape(folder), "*.dist-info")))


def _author(file: str, installed: tuple[str, ...]) -> _Author:
    if file.startswith("<"):
        return _Author.PYTHON if file.startswith("<frozen ") else _Author.UNSAVED
    file = os.path.abspath(file)
    if file.startswith(_PACKAGE):
        return _Author.THREADCTX
    if file.startswith(installed) or re.search("/(site|dist)-packages/", file):
        return _Author.LIBRARY
    return _Author.PYTHON if file.startswith((_STANDARD_LIBRARY, _SCRIPTS)) else _Author.USER


cuda_api.starters.append(starter_of_cuda)
