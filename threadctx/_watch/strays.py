"""A context on the wrong GPU, and the words in which it is reported."""

from __future__ import annotations

from dataclasses import dataclass, field
from traceback import FrameSummary

from threadctx._errors import ThreadCtxError
from threadctx._watch.culprits import Culprit


class StrayContextError(ThreadCtxError):
    """A watch has ended that found contexts on GPUs which it did not allow.

    For example:

        with watch("cuda1", on_stray="raise"):
            driver.primary_context(0)  # the end of the block raises StrayContextError
    """


class StrayContextWarning(RuntimeWarning):
    """A watch has found a context on a GPU which it does not allow.

    For example:

        warnings.simplefilter("error", StrayContextWarning)
    """


_FOR_PYTHON = (
    "If that code names or picks a GPU, give it yours. If not, run it in `with gpu_context(...)`,\n"
    "or call inherit_in_threads() before its thread starts: an unbound thread lands on GPU 0."
)
_FOR_NATIVE = (
    "A library's own thread inherits no scope. Tell that library which GPU to use, or hide the\n"
    "others from the process with CUDA_VISIBLE_DEVICES or child_env()."
)
_FOR_EARLIER = "Start the watch before the imports, or use `threadctx run --watch`."


@dataclass(frozen=True)
class Stray:
    """A context on the GPU numbered `device`. `str()` gives the whole report, with the remedy.

    `already_there` means that it is older than the watch. For such a context, and for one that
    could not be traced, `thread` and `library` are None and `stack` is empty.
    """

    device: int
    already_there: bool
    _report: str = field(repr=False)
    thread: str | None = None
    stack: list[FrameSummary] = field(default_factory=list, repr=False, hash=False)
    library: str | None = None

    def __str__(self) -> str:
        return self._report


def traced(device: int, objection: str, culprit: Culprit) -> Stray:
    remedy = _FOR_PYTHON if culprit.stack else _FOR_NATIVE
    where = f"on cuda{device}, which {objection}"
    report = f"A context was made {where},\nby {culprit.description}\nRemedy: {remedy}"
    return Stray(device, False, report, culprit.thread, culprit.stack, culprit.library)


def untraced(device: int, objection: str, why: str | None) -> Stray:
    """With no reason, the context is older than the watch."""
    where = f"on cuda{device}, which {objection}"
    if why:
        return Stray(device, False, f"A context was made {where}.\nIts line is unknown: {why}")
    report = f"A context was already {where}, before the watch began.\nRemedy: {_FOR_EARLIER}"
    return Stray(device, True, report)


StrayContextError.__module__ = StrayContextWarning.__module__ = "threadctx"
