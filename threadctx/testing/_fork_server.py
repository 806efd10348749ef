"""A pytest that has read its plugins and conftest files, and then forks for each test.

Starting pytest takes longer than most tests do. A library path is read as a process starts, so each
environment has a server of its own.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from typing import Any

import pytest

from threadctx._driver import cuda_api

_SOCKET = "THREADCTX_PYTEST_SERVER"
# Not `-m pytest`, which would put the working folder on the path when the parent had not.
_RUN_PYTEST = "import sys; del sys.path[:sys.path[0] == '']; import pytest; sys.exit(pytest.main())"
_MAX_SERVERS = 8
_SECONDS_TO_PRINT_STACKS = 1

_servers: dict[object, _Server] = {}  # the least recently used first


def run(config: pytest.Config, env: dict[str, str], request: object) -> tuple[int, str]:
    """The exit status of the process that was given `request`, and what it printed."""
    env["PYTHONPATH"] = os.pathsep.join(entry or os.getcwd() for entry in sys.path)
    env.pop("PYTEST_CURRENT_TEST", None)
    key = config, frozenset(env.items())
    server = _servers.pop(key, None) or _Server(config, env)
    try:
        status = server.run(request)
    except pytest.fail.Exception as error:  # from pytest-timeout
        pytest.fail(f"{error}\nThe test's process printed:\n{server.abort()}")
    except BaseException:
        server.abort()
        raise
    if server.process.poll() is None:
        _servers[key] = server
    while len(_servers) > _MAX_SERVERS:
        _servers.pop(next(iter(_servers))).close()
    return status, server.printed()


class _Server:
    def __init__(self, config: pytest.Config, env: dict[str, str]) -> None:
        # A file, not a pipe: a process that a test leaves behind must not keep us waiting.
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._link = ours.makefile("rwb", buffering=0)
            arguments = [f"--rootdir={config.rootpath}", *map(str, config.invocation_params.args)]
            self.process = subprocess.Popen(
                [sys.executable, "-c", _RUN_PYTEST, *arguments],
                env={**env, _SOCKET: str(theirs.fileno())},
                cwd=config.invocation_params.dir,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        config.add_cleanup(self.close)

    def run(self, request: object) -> int:
        with contextlib.suppress(ConnectionError):
            self._link.write(json.dumps(request).encode() + b"\n")
            if answer := self._link.readline():
                return int(answer)
        return self.process.wait()  # it failed to start, or ran the test itself

    def printed(self) -> str:
        """Since the last call."""
        self._output.seek(0)
        text = self._output.read().decode(errors="replace")
        self._output.truncate(0)
        return text

    def abort(self) -> str:
        """Ends the test's processes, once Python has printed the stacks of its threads."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGABRT)
            time.sleep(_SECONDS_TO_PRINT_STACKS)
            os.killpg(self.process.pid, signal.SIGKILL)
        return self.printed()

    def close(self) -> None:
        self._link.close()
        self._output.close()
        self.process.kill()
        self.process.wait()


def serve() -> Any:
    """Returns None unless this is a server. A server returns a request in each of its forks."""
    number = os.environ.pop(_SOCKET, None)  # a pytest that a test starts is no server
    if number is None:
        return None
    with socket.socket(fileno=int(number)) as parent, parent.makefile("rwb", buffering=0) as link:
        for line in link:
            # A conftest file may have started what no fork survives. Then this serves one test.
            can_fork = not cuda_api.initialized_here() and threading.active_count() == 1
            if not can_fork or not (child := os.fork()):
                faulthandler.enable()
                return json.loads(line)
            link.write(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)
