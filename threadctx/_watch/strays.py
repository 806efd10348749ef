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
    _objection: str = field(repr=False)
    _culprit: Culprit | None = field(default=None, repr=False)
    _untraced_because: str | None = field(default=None, repr=False)

    @property
    def thread(self) -> str | None:
        return self._culprit.thread if self._culprit else None

    @property
    def stack(self) -> list[FrameSummary]:
        """The user's own line, and then its callers. Empty for a native thread."""
        return list(self._culprit.stack) if self._culprit else []

    @property
    def library(self) -> str | None:
        """The path of the shared library, if a native thread made the context."""
        return self._culprit.libraries[0][0] if self._culprit and self._culprit.libraries else None

    def __str__(self) -> str:
        where = f"on cuda{self.device}, which {self._objection}"
        if self._culprit is not None:
            remedy = _FOR_PYTHON if self.stack else _FOR_NATIVE
            return f"A context was made {where},\nby {self._culprit}\nRemedy: {remedy}"
        if self.already_there:
            return f"A context was already {where}, before the watch began.\nRemedy: {_FOR_EARLIER}"
        return f"A context was made {where}.\nIts line is unknown: {self._untraced_because}"


StrayContextError.__module__ = StrayContextWarning.__module__ = "threadctx"
