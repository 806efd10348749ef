"""Names the line that started CUDA, once a child that was forked after it is refused a GPU.

A fork alone is no fault: the workers of a data loader never ask for one.
"""

from __future__ import annotations

import atexit
import os
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

from threadctx import _errors as errors
from threadctx._driver import cuda_api
from threadctx._patching.patches import patch, wrap
from threadctx._watch.culprits import starter_of_cuda

# CUPTI is silent in a late fork, and PyTorch never asks the driver, so errors are all that shows.
_REFUSAL = re.compile(
    "re-initialize CUDA in forked|initialization error|CUDA_ERROR_NOT_INITIALIZED"
    "|initialize the GPU in a subprocess"
)
_TOOL = 4  # of sys.monitoring; Python reserves it for nobody
_REMEDY = "Remedy: Do that after the fork, or start children with the 'spawn' method."

started_by_command = False
_cuda_was_started = False
_unsaid: list[Callable[[str], None]] = []  # holds `say`, in a late fork, until it has been used


def explain_with(say: Callable[[str], None]) -> None:
    def before_fork() -> None:
        global _cuda_was_started
        _cuda_was_started = _cuda_was_started or cuda_api.initialized_here()

    def in_child() -> None:
        if _cuda_was_started:
            _unsaid[:] = [say]
            _look_at_errors()

    os.register_at_fork(before=before_fork, after_in_child=in_child)
    errors.on_refused_fork.append(_explain)


def _look_at_errors() -> None:
    monitoring: Any = getattr(sys, "monitoring", None)  # from Python 3.12
    if monitoring is None or monitoring.get_tool(_TOOL) not in (None, "threadctx"):
        _look_at_tracebacks()
    elif monitoring.get_tool(_TOOL) is None:
        monitoring.use_tool_id(_TOOL, "threadctx")
        monitoring.register_callback(_TOOL, monitoring.events.RAISE, _on_raise)
        monitoring.set_events(_TOOL, monitoring.events.RAISE)


def _on_raise(code: object, offset: int, error: BaseException) -> None:
    # Not str(error), which may be slow or may itself raise.
    _explain_if_refusal(" ".join(text for text in error.args if type(text) is str))


@patch("traceback", "TracebackException")
def _look_at_tracebacks() -> None:
    """Under `threadctx run --watch`, it notices that a forked child was refused a GPU.

    Pools, loggers and multiprocessing all format a child's error through this class.
    """

    def initialize(original: Callable[..., None], self: Any, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _explain_if_refusal(str(self))

    wrap(traceback.TracebackException, "__init__", initialize)
    atexit.register(lambda: _explain_if_refusal(str(getattr(sys, "last_value", ""))))


def _explain_if_refusal(message: str) -> None:
    if _unsaid and _REFUSAL.search(message):
        _explain()


def _explain() -> None:
    try:
        say = _unsaid.pop()
    except IndexError:
        return
    if starter := starter_of_cuda():
        cause = f"by {starter}\n{_REMEDY}"
    elif started_by_command:
        cause = "by `threadctx run --device`.\nRemedy: Leave that out, and bind in each child."
    else:
        cause = "by code that was not traced.\nRemedy: `threadctx doctor --import MODULE` finds it."
    say(f"Process {os.getpid()} cannot use a GPU: it was forked after CUDA was started\n{cause}")
