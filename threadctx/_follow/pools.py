"""Inheritance in the standard thread pools: the context goes with each piece of work."""

from __future__ import annotations

import functools
import sys
from itertools import chain, repeat
from typing import Any

from threadctx._follow.pausing import PausedScopes
from threadctx._follow.propagation import Work, carry
from threadctx._patching.import_hook import when_imported
from threadctx._patching.patches import patch, wrap
from threadctx._scope import hooks


@functools.cache
def reach_pools() -> None:
    when_imported("concurrent.futures.thread", _reach_executors)
    when_imported("multiprocessing.pool", _reach_thread_pools)
    hooks.reach_hosts("threads")


def _inherits(executor: object) -> bool:
    interpreters = sys.modules.get("concurrent.futures.interpreter")  # their work is pickled
    is_remote = isinstance(executor, getattr(interpreters, "InterpreterPoolExecutor", ()))
    return getattr(executor, "_threadctx_inherits", not is_remote)


@patch("concurrent.futures", "ThreadPoolExecutor.submit, map", essential=True)
def _reach_executors(module: Any) -> None:
    """With inheritance, work runs in its submitter's context."""

    def submit(original: Any, self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(self, carry(fn, self) if _inherits(self) else fn, *args, **kwargs)

    def map_(original: Any, /, self: Any, fn: Any, *iterables: Any, **options: Any) -> Any:
        # With `buffersize`, tasks are submitted by whoever reads the results.
        if options.get("buffersize") is not None and _inherits(self):
            fn = carry(fn, self)
        return original(self, fn, *iterables, **options)

    wrap(module.ThreadPoolExecutor, "submit", submit)
    if sys.version_info >= (3, 14):
        wrap(module.ThreadPoolExecutor, "map", map_)


@patch("multiprocessing", "ThreadPool's methods", essential=True)
def _reach_thread_pools(module: Any) -> None:
    """With inheritance, work and its callbacks run in their submitter's context."""

    def submit(original: Any, /, self: Any, func: Any, *args: Any, **options: Any) -> Any:
        given, callbacks = list(args), slice(2, 4)  # the same positions in each
        given[callbacks] = [carry(callback, self) for callback in given[callbacks]]
        for name in options.keys() & {"callback", "error_callback"}:
            options[name] = carry(options[name], self)
        return original(self, carry(func, self), *given, **options)

    def map_(original: Any, self: Any, func: Any, iterable: Any, *args: Any, **options: Any) -> Any:
        is_read_later = "imap" in original.__name__ or hasattr(iterable, "__len__")
        items = _Items(iterable) if is_read_later else iterable
        return submit(original, self, func, items, *args, **options)

    wrap(module.ThreadPool, "apply_async", submit)
    for name in ("map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered"):
        wrap(module.ThreadPool, name, map_)


class _Items:
    """An iterable that the pool's own thread reads in the submitter's context."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        self._next = Work(functools.partial(PausedScopes().call, next))  # its blocks pause with it

    def __len__(self) -> int:
        return len(self._iterable)

    def __iter__(self) -> Any:
        return map(self._next, repeat(chain.from_iterable([self._iterable])))
