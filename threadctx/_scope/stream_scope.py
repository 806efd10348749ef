"""A private stream, and making it the libraries' current one for the length of a task."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from threadctx._driver.streams import Stream
from threadctx._scope.adapter import Adapter
from threadctx._scope.scope import gpu_context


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
        if not self._undos or not self.stream.takes_work():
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
