"""Watches, and the one subscription that they share."""

from __future__ import annotations

import atexit
import contextvars
import functools
import inspect
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

from threadctx import _errors as errors
from threadctx._driver import cuda_api
from threadctx._libraries import notice_profilers
from threadctx._locks import ForkSafeLock
from threadctx._watch import allowances, cupti, listener, thread_names
from threadctx._watch.allowances import Allowance
from threadctx._watch.culprits import Sighting, culprit_of, read
from threadctx._watch.strays import Stray, StrayContextError, StrayContextWarning

_lock = ForkSafeLock()  # guards what follows, and each watch's findings; no user's code runs in it
_watches: list[Watch] = []
_subscription: cupti.Subscription | None = None
_left_to_profiler: str | None = None  # for good, since PyTorch's never gives CUPTI back


def watch(allowed: object = None, *, on_stray: str | Callable[[Stray], object] = "warn") -> Watch:
    """From now on, report each context made on another GPU, and by what code. Initialises nothing.

    `allowed` takes targets. None means the GPUs that the program has asked threadctx for by the
    time that the context is made, and an empty list means none. `on_stray` is "warn", "raise" (when
    the watch ends), or a function, which is called with each stray, on any thread.

    A GPU is asked for by entering a scope, binding a thread, `driver.set_device` or Theano's `use`.
    Making a Binding or setting Theano's flags is not enough. The main thread pauses for up to two
    seconds while `on_stray` runs, and an error from it is raised when the watch ends. If the block
    itself raised, that error wins and the watch's becomes a warning.

    The result is a context manager with `.stop()` and `.strays`. Watches may overlap, and continue
    in forked children. Each stray has these attributes, and `str(stray)` is the whole report:

    - `device` and `thread` are the GPU's number and the thread's name.
    - `stack` holds FrameSummary objects for your own line and its callers.
    - `library` is the path of the shared library, for a native thread that has no stack.
    - `already_there` says that the context is older than the watch, so nothing else is known.

    CUPTI is looked for among the loaded libraries, NVIDIA's packages, the conda environment, the
    toolkit (CUDA_HOME, CUDA_PATH, /usr/local/cuda) and the library path, in that order. Without it,
    the driver is asked when `.strays` is read and when the watch ends.

    For example:

        with watch("cuda1", on_stray="raise"):
            work()
    """
    choice = on_stray.strip().lower() if isinstance(on_stray, str) else None
    if choice not in ("warn", "raise") and not callable(on_stray):
        kind = TypeError if choice is None else ValueError
        raise kind(f"on_stray is 'warn', 'raise' or a function of one stray, not {on_stray!r}.")
    if inspect.iscoroutinefunction(on_stray):
        raise TypeError(
            "on_stray may be called on any thread, where nothing would await it. Give a plain "
            "function, which may use loop.call_soon_threadsafe."
        )
    allowance = allowances.ASKED_FOR if allowed is None else allowances.of_targets(allowed)
    report = on_stray if callable(on_stray) else _warn if choice == "warn" else None
    return Watch(allowance, report, lambda text: warnings.warn(text, RuntimeWarning, stacklevel=5))


def ignore(report: object) -> None:
    pass


def _warn(stray: Stray) -> None:
    file, line = (stray.stack[0].filename, stray.stack[0].lineno) if stray.stack else (None, 0)
    warnings.warn_explicit(str(stray), StrayContextWarning, file or "threadctx.watch", line or 0)


class Watch:
    """Lasts until `stop()`, the end of its `with` block, or the end of the program."""

    _error: BaseException | None  # the first that `report` raised

    def __init__(
        self,
        allowance: Allowance,
        report: Callable[[Stray], object] | None,
        say: Callable[[str], object],
    ) -> None:
        """With no `report`, strays are raised at the end. `say` is told when tracing is lost."""
        self._allowance, self._report, self._say = allowance, report, say
        self._variables = contextvars.copy_context()  # warning filters may live there
        self._reporting = ForkSafeLock()
        self._forget_findings()
        _prepare_process()
        with _lock:
            _collect()
            self._untraced_because = _subscribe()
            _watches.append(self)
        try:
            with _lock:
                self._survey(already_there=True)
            if self._untraced_because:
                self._say_untraced()
        except BaseException:
            self._detach()
            raise
        self._report_news()

    @property
    def strays(self) -> list[Stray]:
        """Those found so far, oldest first."""
        self._catch_up()
        return list(self._strays)

    def stop(self) -> None:
        """Reports what is left, and raises what `on_stray` could not. Harmless a second time."""
        try:
            self._catch_up()
        finally:
            self._detach()
        self._report_news()
        error, self._error = self._error, None
        if self._report is None and self._news:
            error = StrayContextError("\n\n".join(map(str, self._news)))
            self._news.clear()
        if error is not None:
            raise error

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        try:
            self.stop()
        except Exception as second:
            if kind is None:
                raise
            with suppress(Exception):  # the body's error comes first, even if warnings are errors
                warnings.warn(str(second), StrayContextWarning, stacklevel=2)

    def _forget_findings(self) -> None:
        self._strays: list[Stray] = []
        self._news: deque[Stray] = deque()
        self._has_context: set[int] = set()
        self._error = None

    def _detach(self) -> None:
        with _lock:
            if self in _watches:
                _watches.remove(self)
            if not _watches:
                _unsubscribe()

    def _catch_up(self) -> None:
        with _lock:
            _collect()
            if self._untraced_because and self in _watches:
                self._survey(already_there=False)

    def _survey(self, already_there: bool) -> None:
        """Asks the driver, which lists only primary contexts and this thread's."""
        if not cuda_api.initialized_here():
            return
        numbers = [row[0] for row in cuda_api.query_devices()]
        current = cuda_api.get_device()
        found = [
            number for number in numbers if number == current or cuda_api.primary_is_active(number)
        ]
        _collect()  # so that a context which has just been traced is not reported twice
        for device in found:
            if device not in self._has_context and not self._allows(device, time.monotonic_ns()):
                why = self._untraced_because
                self._add(Stray(device, already_there, self._allowance.objection, None, why))

    def _judge(self, seen: Sighting) -> None:
        if not self._allows(seen.device, seen.nanoseconds):
            self._add(Stray(seen.device, False, self._allowance.objection, culprit_of(seen)))

    def _allows(self, device: int, nanoseconds: int) -> bool:
        self._has_context.add(device)
        return self._allowance.permits(device, nanoseconds)

    def _add(self, stray: Stray) -> None:
        self._strays.append(stray)
        self._news.append(stray)

    def _report_news(self) -> None:
        with self._reporting:
            while self._report is not None and self._news:
                try:
                    self._variables.copy().run(self._report, self._news.popleft())
                except BaseException as error:
                    self._error = self._error or error

    def _say_untraced(self) -> None:
        self._say(
            f"The watch cannot name lines: {self._untraced_because} When it ends, it will still "
            "report which GPUs have gained contexts."
        )


def _subscribe() -> str | None:
    """Returns why contexts cannot be traced, if they cannot."""
    global _subscription
    if _subscription is None and not _left_to_profiler and not cuda_api.forked_late():
        listener.listen(_deliver)
        try:
            _subscription = cupti.Subscription()
        except (cupti.CannotTrace, errors.NoDriverError) as error:
            return str(error)
    return _left_to_profiler


def _unsubscribe() -> None:
    global _subscription
    if _subscription is not None:
        _subscription.cancel()
    _subscription = None


def _give_way(library: str) -> None:
    global _left_to_profiler
    with _lock:
        _left_to_profiler = f"it gave way to {library}'s profiler, as {cupti.WITHOUT_THE_PROFILER}"
        _unsubscribe()
        _collect()
        losers = [each for each in _watches if not each._untraced_because]
        for each in losers:
            each._untraced_because = _left_to_profiler
    for each in losers:
        each._say_untraced()


def _collect() -> None:
    for seen in map(read, listener.take()):
        if seen.device < 0:
            errors.note_refused_fork()
        else:
            for each in _watches:
                each._judge(seen)


def _deliver() -> None:
    for each in list(_watches):
        each._catch_up()
        each._report_news()


@functools.cache
def _prepare_process() -> None:
    thread_names.remember()
    notice_profilers(_give_way)  # PyTorch's would record nothing if it found CUPTI taken
    os.register_at_fork(
        before=listener.before_fork,
        after_in_parent=listener.after_fork_in_parent,
        after_in_child=_after_fork,
    )
    atexit.register(_stop_all)
    with suppress(RuntimeError):  # Python is exiting already
        # The children of multiprocessing run these, though they skip atexit.
        threading._register_atexit(_deliver)  # type: ignore[attr-defined]


def _after_fork() -> None:
    for each in _watches:
        each._forget_findings()
    listener.listen(_deliver)


def _stop_all() -> None:
    listener.close()
    with ExitStack() as stack:  # each stops, whatever the others raise
        for each in list(_watches):
            stack.callback(each.stop)


watch.__module__ = "threadctx"
