"""`threadctx run --watch`: a watch in this process and its Python children, on standard error."""

from __future__ import annotations

import functools
import json
import os
from contextlib import suppress

from threadctx._driver import cuda_api
from threadctx._driver.devices import devices
from threadctx._watch import refused_forks
from threadctx._watch.allowances import ASKED_FOR
from threadctx._watch.watching import Watch, ignore

_SETTINGS = "THREADCTX_WATCH"
_STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
_watched: list[Watch] = []


def watch_with_children() -> None:
    """The GPU that this thread is bound to, if any, is allowed in every process."""
    device = cuda_api.get_device()
    chosen = None if device is None else devices()[device].uuid
    os.environ[_SETTINGS] = json.dumps([chosen, os.environ.get("CUDA_VISIBLE_DEVICES")])
    paths = [_STARTUP_FOLDER, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if os.pathsep in _STARTUP_FOLDER:
        _print(f"New interpreters are not watched, as PYTHONPATH cannot hold {_STARTUP_FOLDER!r}.")
    refused_forks.started_by_command = device is not None
    watch_this_process(is_child=False)


def watch_this_process(is_child: bool) -> None:
    if _SETTINGS in os.environ and not _watched:
        chosen, visible = json.loads(os.environ[_SETTINGS])
        allowance = ASKED_FOR._replace(permits=functools.partial(_permits, chosen, visible))
        refused_forks.explain_with(_print)
        # If tracing is impossible, the first process says so for all.
        _watched.append(Watch(allowance, _print, ignore if is_child else _print))


def _permits(chosen: str | None, visible_at_first: str | None, device: int, when: int) -> bool:
    if ASKED_FOR.permits(device, when):
        return True
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    # One GPU, or the UUIDs that child_env() writes, were picked for this very process.
    is_assigned = visible is not None and (
        "," not in visible or visible.startswith(("GPU-", "MIG-"))
    )
    if is_assigned and visible != visible_at_first:
        return True
    return chosen is not None and devices()[device].uuid == chosen


def _print(report: object) -> None:
    """Writes once to descriptor 2, so that processes do not interleave and nothing redirects it."""
    with suppress(OSError):
        os.write(2, f"threadctx: {report}\n".encode(errors="backslashreplace"))
