"""A private stream, and making it the libraries' current one for the length of a task."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from threadctx._core.contexts import ContextRef
from threadctx._core.scope import gpu_context
from threadctx._scopes import stream_calls
from threadctx._scopes.adapter import Adapter


class Stream:
    """A worker's CUDA stream: `.handle` is the CUstream and `.device` its GPU's number."""

    __slots__ = ("_context", "_life", "_owner", "device", "handle")

    def __init__(self, context: ContextRef) -> None:
        self._context, self._owner = context, context.handle or 0
        self._life = stream_calls.life_of(self._owner)
        self.device = context.index
        self.handle = stream_calls.create()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle

    def __repr__(self) -> str:
        return f"<Stream {self.handle:#x} on cuda{self.device}>"

    def _is_alive(self) -> bool:
        """Resetting a context destroys its streams."""
        return stream_calls.life_of(self._owner) == self._life

    def _takes_work(self) -> bool:
        return self._is_alive() and not stream_calls.is_capturing(self.handle)


class StreamScope:
    """One task's use of its worker's stream."""

    __slots__ = ("_undos", "stream")

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self._undos: dict[Adapter, Callable[[], object]] = {}

    def switch(self, libraries: Iterable[Adapter]) -> None:
        for library in libraries:
            if (block := library.use_stream(self.stream)) is not None:
                block.__enter__()
                self._undos[library] = partial(block.__exit__, None, None, None)

    def close(self) -> None:
        while self._undos:
            self._undos.popitem()[1]()

    def return_to_default(self) -> list[Adapter]:
        """Puts libraries back on the default stream, and returns those that moved.

        One that the task has given a stream of its own stays there, and so does a capture.
        """
        if not self._undos or not self.stream._takes_work():
            return []
        ours = self.stream.handle
        moved = [each for each in self._undos if ours in (each.current_streams() or [ours])]
        with gpu_context(self.stream.device):  # PyTorch selects a stream's GPU along with it
            for library in moved:
                self._undos.pop(library)()
        return moved


class _Running(threading.local):
    scope: StreamScope | None = None


running = _Running()


def current_stream() -> Stream | None:
    """The running task's private stream, or None. Initialises nothing.

    Give its `.handle`, or the object itself where `__cuda_stream__` is understood, to libraries
    other than PyTorch and CuPy. Its `.device` is the GPU's number.

    For example:

        engine.execute_async_v3(current_stream().handle)
    """
    return running.scope.stream if running.scope else None


@contextmanager
def default_stream() -> Iterator[None]:
    """For making arrays that all workers share.

    An allocator reuses a freed block on the stream that made it. Only the default stream waits
    for every worker that may still be reading the block.
    """
    scope = running.scope
    moved = scope.return_to_default() if scope else []
    try:
        yield
    finally:
        if scope and moved:
            with gpu_context(scope.stream.device):
                scope.switch(moved)


current_stream.__module__ = "threadctx"
