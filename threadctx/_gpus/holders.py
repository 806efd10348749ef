"""Who holds each claim, in words."""

from __future__ import annotations

import contextlib
import pwd
from pathlib import Path
from typing import Any

from threadctx._gpus.ledger import Ledger

_MAX_COMMAND = 80


def on(ledger: Ledger, uuid: str) -> list[dict[str, Any]]:
    return [_holder(*ledger.pid_at(uuid, place)) for place in ledger.places(uuid)]


def _holder(pid: int, is_here: bool) -> dict[str, Any]:
    """`user` and `command` are None for a process that cannot be seen from here."""
    user = command = None
    if is_here:
        with contextlib.suppress(OSError, KeyError):
            process = Path("/proc", str(pid))
            words = (process / "cmdline").read_bytes().decode(errors="replace").split("\0")
            command = " ".join(words).strip()
            user = pwd.getpwuid(process.stat().st_uid).pw_name
    return {"pid": pid, "in_other_container": not is_here, "user": user, "command": command}


def describe(holder: dict[str, Any]) -> str:
    text = f"process {holder['pid']}"
    if holder["in_other_container"]:
        text += " in another container"
    if holder["user"]:
        text += f" of {holder['user']}"
    if command := holder["command"]:
        # As a literal, since another user's command may hold control characters.
        text += f" ({command[:_MAX_COMMAND]!a}{'...' * (len(command) > _MAX_COMMAND)})"
    return text
