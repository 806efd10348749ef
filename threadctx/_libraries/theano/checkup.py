"""The doctor's check of Theano: it starts the GPU in a new process, as a program would."""

from __future__ import annotations

import subprocess
import sys

from threadctx._driver.listing import PACKAGE_PARENT

_SECONDS = 300  # the first start compiles
_CHILD = """
import sys
sys.path.append(sys.argv[1])
try:
    from threadctx._libraries.theano.startup import use
    use()
except Exception as error:
    print("\\0", error)
    sys.exit(1)
"""


def problems() -> list[tuple[str, str]]:
    command = [sys.executable, "-c", _CHILD, PACKAGE_PARENT]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        remedy = "Another process may hold its compile lock: run `theano-cache unlock`."
        return [(f"Theano did not start the GPU within {_SECONDS} s.", remedy)]
    if not child.returncode:
        return []
    cause = " ".join(child.stdout.decode(errors="replace").partition("\0")[2].split())
    remedy = cause or f"Its process ended with status {child.returncode}."
    return [("Theano is installed, but cannot start the GPU.", remedy)]
