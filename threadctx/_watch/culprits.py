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
from dataclasses import dataclass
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
    thread_name: str  # the kernel's, with a character for each byte
    python_stack: list[tuple[str, int, str]]  # file, line and function, from the innermost
    native_stack: list[int]  # return addresses, likewise


@dataclass(frozen=True)
class Culprit:
    """`stack` is the user's own line and then its callers; `inside` is what that line called."""

    thread: str
    process: int
    stack: tuple[FrameSummary, ...]
    inside: tuple[FrameSummary, ...]
    libraries: tuple[tuple[str, str | None], ...]  # for a native thread: each, with its function

    def __str__(self) -> str:
        kind = "thread" if self.stack else "native thread"
        who = f"{kind} {self.thread!r} of process {self.process}"
        if not self.stack:
            places = [f"  {file}{f', in {name}' if name else ''}" for file, name in self.libraries]
            return "\n".join([f"{who}, in:", *(places or ["  a library that left no trace"])])
        parts = [
            (f"{who}, at:", self.stack[:1]),
            ("which called:", self.inside),
            ("and was called from:", self.stack[1:]),
        ]
        text = "".join(f"{title}\n{''.join(format_list(part))}" for title, part in parts if part)
        return text.rstrip("\n")


def read(event: bytes) -> Sighting:
    return Sighting(*json.loads(event))


def culprit_of(seen: Sighting) -> Culprit:
    frames = [
        FrameSummary(*frame)
        for frame in seen.python_stack
        if not frame[0].startswith("<frozen importlib")
    ]
    authors = _authors(frames)
    best = min(authors, default=_Author.USER)
    worth_naming = [n for n, author in enumerate(authors) if author <= max(best, _Author.UNSAVED)]
    # What lies beyond the user's outermost line is a test runner, a pool or a launcher.
    own, last = (authors.index(best), worth_naming[-1]) if frames else (0, -1)
    callers = [frames[n] for n in range(own + 1, last + 1) if authors[n] < _Author.PYTHON]
    libraries: dict[str, str | None] = {}
    for address in () if frames else seen.native_stack:
        file, function = map(os.fsdecode, listener.locate(address))
        if file and not _GO_BETWEENS.match(os.path.basename(file)):
            libraries[file] = libraries.get(file) or function or None
    kernels_name = os.fsdecode(seen.thread_name.encode("latin-1"))
    return Culprit(
        thread=thread_names.name_of(seen.thread, seen.process) or kernels_name,
        process=seen.process,
        stack=(*frames[own : own + 1], *callers),
        inside=tuple(reversed(frames[:own])),
        libraries=tuple(libraries.items()),
    )


def starter_of_cuda() -> Culprit | None:
    return culprit_of(read(start)) if (start := listener.start_of_cuda()) else None


def _authors(frames: Sequence[FrameSummary]) -> list[_Author]:
    folders = map(os.path.abspath, sys.path[1:])  # the first holds the script
    installed = tuple(os.path.join(folder, "") for folder in folders if _has_packages(folder))
    authors = [_author(frame.filename, installed) for frame in frames]
    if authors[-1:] == [_Author.UNSAVED] and "/multiprocessing/" in frames[-2:][0].filename:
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
