"""Finds the import that initialises CUDA, by asking the driver around each module's body."""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import traceback
from typing import Any

from threadctx._driver import cuda_api
from threadctx._driver.devices import devices
from threadctx._driver.listing import PACKAGE_PARENT
from threadctx._errors import ThreadCtxError

_CHILD = (
    "import sys; here = sys.path[:]; sys.path.insert(0, sys.argv.pop()); "
    "from threadctx._doctor.imports import _trace; sys.path[:] = here; _trace(*sys.argv[1:])"
)


def investigate(module: str) -> dict[str, Any]:
    """Import `module` in a new process. `chain` runs from it down to the one that started CUDA."""
    module = module.strip().partition(":")[0]  # gunicorn and Celery users type app:app
    folder = os.getcwd()
    if module.endswith(".py") and os.path.isfile(module):
        folder, module = os.path.split(os.path.abspath(module[:-3]))
    with tempfile.NamedTemporaryFile("r") as answer:
        status = subprocess.call(
            [sys.executable, "-c", _CHILD, module, folder, answer.name, PACKAGE_PARENT],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,  # what the module prints must not mix with the JSON
        )
        written = answer.read()
    crashed = {"initialized": False, "chain": [], "error": f"Its process ended with {status}."}
    outcome = {"module": module, **(json.loads(written) if written else crashed)}
    try:
        outcome["has_gpu"] = bool(devices())
    except ThreadCtxError:
        outcome["has_gpu"] = False
    return outcome


def describe(outcome: dict[str, Any]) -> str:
    module, chain = outcome["module"], outcome["chain"]
    lines = []
    if outcome["initialized"] and not chain:
        lines.append("CUDA was initialised as Python started: check sitecustomize and .pth files.")
    elif outcome["initialized"]:
        lines.append(f"Importing {module} initialises CUDA, through these imports:")
        for depth, link in enumerate(chain, 1):
            place = f"  (imported at {link['file']}:{link['line']})" if link["file"] else ""
            lines.append(f"{'  ' * depth}{link['module']}{place}")
        lines += [
            f"{chain[-1]['module']} did it ({chain[-1]['source']}).",
            "Remedy: move that call, or one of these imports, into a function that runs after the "
            "fork; or start children as new interpreters.",
        ]
    if outcome["error"]:
        lines.append(f"Importing {module} failed. {outcome['error']}")
    elif not outcome["initialized"]:
        lines.append(f"Importing {module} does not initialise CUDA.")
        if not outcome["has_gpu"]:
            lines.append(
                "But no GPU is visible here, so nothing could have. To check for real, run: "
                f"threadctx simulate -- threadctx doctor --import {module}"
            )
    return "\n".join(lines)


class _Tracer(threading.local):
    """Each thread has its own chain of imports."""

    def __init__(self, outcome: dict[str, Any]) -> None:
        self.outcome = outcome
        self.chain: list[dict[str, Any]] = []

    def check(self) -> None:
        """CUDA was not initialised at the last check, and only the innermost module has run."""
        if self.chain and not self.outcome["initialized"] and cuda_api.initialized_here():
            self.outcome.update(initialized=True, chain=list(self.chain))

    def load(self, load_module: Any, spec: Any) -> Any:
        self.check()
        self.chain.append({"module": spec.name, "source": spec.origin, **_importing_line()})
        try:
            return load_module(spec)
        finally:
            self.check()
            self.chain.pop()


def _importing_line() -> dict[str, Any]:
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        owner = frame.f_globals.get("__name__", "")
        if frame.f_code is _trace.__code__:
            break
        if owner != __name__ and not owner.startswith(("importlib", "_frozen_importlib")):
            return {"file": frame.f_code.co_filename, "line": line}
    return {"file": None, "line": None}


def _trace(module: str, folder: str, answer: str) -> None:
    outcome = {"initialized": cuda_api.initialized_here(), "chain": [], "error": None}
    tracer = _Tracer(outcome)
    # Every module, compiled or not and whatever its loader, is created and run inside this call.
    machinery = sys.modules["importlib._bootstrap"]
    load_module = machinery._load_unlocked
    vars(machinery)["_load_unlocked"] = lambda spec: tracer.load(load_module, spec)
    sys.path.insert(0, folder)
    sys.argv = [module]
    try:
        importlib.import_module(module)
    except BaseException as error:
        outcome["error"] = f"{type(error).__name__}: {error}"
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc()
    with open(answer, "w") as file:
        json.dump(outcome, file)
    sys.stdout.flush()
    os._exit(0)  # threads that the module started must not keep us waiting
