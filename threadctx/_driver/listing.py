"""The helper process that starts CUDA to list the GPUs or to try one, so that this one need not."""

from __future__ import annotations

import contextlib
import json
import math
import os
import posix  # gevent and eventlet replace these calls in `os` with ones that need their hub
import selectors
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from threadctx import _errors as errors
from threadctx._driver import cuda_api

# Where a helper process finds this copy of threadctx.
PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, "..", "..", ".."))

_HELPER = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from threadctx._driver.listing import _answer; _answer(1, sys.argv[1])"
)
_TIMEOUT_VARIABLE = "THREADCTX_LIST_TIMEOUT"
_USUAL_SECONDS, _MAX_SECONDS = 20.0, 1e6  # the kernel takes no longer timeout


def ask_helper(env: dict[str, str], question: str = "rows", may_fork: bool = False) -> list[Any]:
    """The rows of `query_devices()` in a process with this environment.

    For the question "context", it also makes one on its first GPU.
    """
    seconds, output = _seconds(), b""
    try:
        output = _run_helper(partial(_start_helper, env, question, may_fork), seconds)
        answer = json.loads(output.splitlines()[-1])
    except TimeoutError:
        raise errors.ThreadCtxError(
            f"The driver did not list the GPUs within {seconds:g} s. Check that nvidia-smi "
            f"responds; if it is only slow, set {_TIMEOUT_VARIABLE} to more seconds."
        ) from None
    except (OSError, IndexError, ValueError) as error:
        reason = output.decode(errors="replace").strip() or error
        raise errors.ThreadCtxError(
            f"The process that lists the GPUs gave no answer ({reason}). Check that "
            f"sys.executable, {sys.executable!r}, is Python, and that nvidia-smi responds."
        ) from error
    if "error" in answer:
        raise getattr(errors, answer["error"])(*answer["arguments"])
    return list(answer["rows"])


def _seconds() -> float:
    text = os.environ.get(_TIMEOUT_VARIABLE) or _USUAL_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return min(float(text), _MAX_SECONDS)
    raise errors.ThreadCtxError(f"{_TIMEOUT_VARIABLE} is {text!r}. Give seconds, such as 60.")


def _interpreter() -> str | None:
    """sys.executable may be a frozen program, or one that embeds Python, as uWSGI does."""
    installed = f"{sys.base_exec_prefix}/bin/python{sys.version_info[0]}.{sys.version_info[1]}"
    is_frozen = getattr(sys, "frozen", False) or not sys.executable
    paths = [] if is_frozen else [sys.executable, installed + sys.abiflags]
    pythons = (path for path in paths if os.path.basename(path).startswith("python"))
    return next(filter(os.path.isfile, pythons), None)


def _start_helper(env: dict[str, str], question: str, may_fork: bool, pipe: int) -> int:
    is_clean = not (cuda_api.initialized_here() or cuda_api.forked_late())
    if not (may_fork and is_clean) and (python := _interpreter()):
        search_path = [entry for entry in sys.path if isinstance(entry, str) and entry]
        # -S keeps sitecustomize and .pth files, which might start CUDA their own way, out of it.
        flags = "-SE" if sys.flags.ignore_environment else "-S"
        command = [python, flags, "-c", _HELPER, question, *search_path, PACKAGE_PARENT]
        outputs = [(os.POSIX_SPAWN_DUP2, pipe, number) for number in (1, 2)]
        return posix.posix_spawn(python, command, env, file_actions=outputs)
    if not is_clean:
        raise errors.ThreadCtxError(
            "With no Python to start, as in a frozen program, the GPUs can be listed for another "
            "process only before CUDA starts. Make this call earlier."
        )
    if (helper := posix.fork()) == 0:
        try:
            os.environ.clear()
            os.environ.update(env)
            _answer(pipe, question)
        finally:
            os._exit(1)
    return helper


def _run_helper(start: Callable[[int], int], seconds: float) -> bytes:
    output, deadline, (reader, writer) = b"", time.monotonic() + seconds, os.pipe()
    with open(reader, "rb", buffering=0) as pipe, selectors.DefaultSelector() as selector:
        with open(writer, "wb"):
            helper = start(writer)
        selector.register(pipe, selectors.EVENT_READ)
        while (left := deadline - time.monotonic()) > 0 and selector.select(left):
            if not (more := pipe.read(1 << 16)):
                with contextlib.suppress(ChildProcessError):  # the program may reap its children
                    posix.waitpid(helper, 0)
                return output
            output += more
    os.kill(helper, signal.SIGKILL)  # with no wait: one that is stuck in the driver does not die
    raise TimeoutError


def _answer(pipe: int, question: str) -> None:
    """The answer is the last line, in ASCII, whatever the locale and whatever was printed."""
    answer: dict[str, object]
    try:
        answer = {"rows": cuda_api.query_devices()}
        if question == "context":
            cuda_api.primary_context(0)
    except errors.DeviceError:
        answer = {"rows": []}
    except errors.ThreadCtxError as error:
        answer = {"error": type(error).__name__, "arguments": error.__reduce__()[1]}
    os.write(pipe, b"\n" + json.dumps(answer).encode())
    os._exit(0)
