"""Turns inheritance on and off, and makes new threads start in their starter's context."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._follow.frames import PLUMBING, raise_in_next_code
from threadctx._follow.pools import reach_pools
from threadctx._follow.propagation import wanted_for_threads
from threadctx._follow.tasks import reach_bound_threads
from threadctx._patching.patches import patch, wrap
from threadctx._scope.scope import Binding, bind_until_thread_ends, current_binding
from threadctx._scope.tokens import carrying_everywhere


class Inheritance:
    """Lasts until `stop()`, or the end of its `with` block. Work under way keeps its context."""

    def stop(self) -> None:
        carrying_everywhere.discard(self)
        wanted_for_threads.discard(self)

    def __enter__(self) -> Inheritance:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()


def inherit_in_threads() -> Inheritance:
    """From now on a new thread starts in its starter's context, and work that is given to a
    standard thread pool, or to anyio's, runs in its submitter's.

    It holds while any of the returned objects has not been stopped. Initialises nothing.

    A worker keeps a GPU that its initializer or `bind_thread` gave it. An initializer starts in the
    context of the worker's starter, so selecting that same GPU in a library's own way cannot be
    detected. Use `make_initializer` instead.

    For example:

        with inherit_in_threads(), gpu_context("cuda1"):
            Thread(target=work).start()
    """
    _wrap_start()
    reach_pools()
    inheritance = Inheritance()
    wanted_for_threads.add(inheritance)
    return inheritance


def inherit() -> Inheritance:
    """As `inherit_in_threads()`, and what a plain thread sends to an event loop takes its scope.

    Tasks need neither: a scope in a coroutine always belongs to its task. Initialises nothing.

    For example:

        inherit()
        with gpu_context("cuda1"):
            Thread(target=work).start()
    """
    reach_bound_threads()
    inheritance = inherit_in_threads()
    carrying_everywhere.add(inheritance)
    return inheritance


@patch("threading", "Thread.start", essential=True)
def _wrap_start() -> None:
    """With inheritance, a thread starts in its starter's context."""

    def start(original: Any, thread: threading.Thread, /, *args: Any, **kwargs: Any) -> Any:
        binding = current_binding() if wanted_for_threads and thread.ident is None else None
        restore = binding and _bind_before_run(thread, binding)
        try:
            return original(thread, *args, **kwargs)
        except Exception:
            if restore:
                restore()
            raise

    wrap(threading.Thread, "start", start)


def _bind_before_run(thread: threading.Thread, binding: Binding) -> Callable[[], None]:
    """Shadows `run` on the instance, so that a subclass's own is covered. Returns the undo."""
    own_run = vars(thread).get("run")

    def restore() -> None:
        vars(thread).pop("run", None)
        if own_run is not None:
            vars(thread)["run"] = own_run

    def run(self: threading.Thread) -> None:
        restore()
        try:
            bind_until_thread_ends(binding, inherited=True)
        except ThreadCtxError as error:
            body = getattr(self, "_target", None) or self.run
            if str(getattr(body, "__module__", "")).partition(".")[0] not in PLUMBING:
                raise
            raise_in_next_code(error)  # a pool's worker must live to report it
        self.run()

    vars(thread)["run"] = MethodType(run, thread)  # Sentry calls the function behind a method
    return restore


inherit.__module__ = inherit_in_threads.__module__ = "threadctx"
