"""Real servers on loopback, for the length of a `with` block."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile

from support import ROOT, wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def get(port, path="/"):
    """The JSON that a server answers with, or the status of its refusal."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
        link.request("GET", path)
        response = link.getresponse()
        return json.load(response) if response.status == 200 else response.status


@contextlib.contextmanager
def running(*command, folder, env=None, port=None):
    """The process has `.output()`. Its children end with it."""
    env = {**os.environ, **(env or {})}
    paths = [folder, ROOT / "tests", ROOT / "examples", env.get("PYTHONPATH")]
    env["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, paths)))
    with tempfile.NamedTemporaryFile("a") as log:
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=env,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def output():
            with open(log.name, errors="replace") as file:
                return file.read()

        process.output = output
        try:
            if port:
                wait_until(lambda: process.poll() is not None or is_listening(port), 600)
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(output())  # pytest shows it if the test fails


def listening_addresses(*processes):
    """The hosts on which these processes and their descendants take connections."""
    import psutil

    found = set()
    for parent in (psutil.Process(process.pid) for process in processes):
        for each in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                links = each.net_connections()
                found |= {link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN}
    return {address.removeprefix("::ffff:") for address in found}
