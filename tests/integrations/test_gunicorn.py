import contextlib
import http.client
import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import wait_until, write
from support.servers import free_port, running

from threadctx import devices

pytestmark = pytest.mark.gunicorn

HOOKS = "python:threadctx.integrations.gunicorn"
SIMULATED = pytest.param("simulated", marks=pytest.mark.simulated_gpus(2))
REAL = pytest.param("real", marks=pytest.mark.real_gpu)
# Not any_gpu, whose one simulated GPU would make every choice the right one.
machines = pytest.mark.parametrize("machine", [SIMULATED, REAL])


@contextlib.contextmanager
def gunicorn(folder, *options, app="gunicorn_app:app"):
    port = free_port()
    command = [sys.executable, "-m", "gunicorn", "-b", f"127.0.0.1:{port}", *options, app]
    with running(*command, folder=folder, port=port, env={"HOME": str(folder)}) as server:

        def get():
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            ) as link:
                link.request("GET", "/")
                return json.load(link.getresponse())

        server.get = get
        yield server


def recording_config(folder, first_lines="from threadctx.integrations.gunicorn import *"):
    source = f"""
        {first_lines}
        def post_worker_init(worker):
            from pathlib import Path
            from support import cuda
            Path("booting-%d" % worker.pid).write_text(cuda.uuid())
            Path("booting-%d" % worker.pid).rename("%d.gpu" % worker.pid)
    """
    return write(folder / "config.py", source)


def settled_workers(folder, count, without=()):
    """The GPU of each live worker, once there are `count` of them."""

    def ready():
        found = {int(file.stem): file.read_text() for file in folder.glob("*.gpu")}
        live = {pid: gpu for pid, gpu in found.items() if Path(f"/proc/{pid}").exists()}
        return len(live) == count and live.keys().isdisjoint(without) and live

    return wait_until(ready)


@pytest.mark.parametrize("options", [[], ["--preload"], ["--threads=2"]], ids=str)
@machines
def test_the_split_survives_replacement_and_reload(tmp_path, options, machine):
    uuids = [gpu.uuid for gpu in devices()[:2]]
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(reversed(uuids))
    even = dict.fromkeys(uuids, 4 // len(uuids))
    config = recording_config(tmp_path)
    with gunicorn(tmp_path, "-c", config, "-w4", "--max-requests=1", *options) as server:
        workers = settled_workers(tmp_path, 4)
        for _ in range(3):
            assert Counter(workers.values()) == even
            answer = server.get()
            assert workers[answer["pid"]] == answer["gpu"]
            workers = settled_workers(tmp_path, 4, without=[answer["pid"]])
        server.send_signal(signal.SIGHUP)
        assert Counter(settled_workers(tmp_path, 4, without=workers).values()) == even


@pytest.mark.simulated_gpus(2)
def test_chosen_devices(tmp_path):
    lines = (
        "import threadctx.integrations.gunicorn as g; pre_fork, post_fork = g.make_hooks('gpu1')"
    )
    with gunicorn(tmp_path, "-c", recording_config(tmp_path, lines), "-w2"):
        assert set(settled_workers(tmp_path, 2).values()) == {devices()[1].uuid}


@machines
def test_the_module_is_a_whole_configuration(tmp_path, machine):
    with gunicorn(tmp_path, "-c", HOOKS) as server:
        assert server.get()["gpu"] == devices()[0].uuid


@machines
def test_a_preload_that_initialises_cuda_is_refused(tmp_path, machine):
    write(tmp_path / "eager.py", "from support import cuda; cuda.init(); app = print")
    with gunicorn(tmp_path, "-c", HOOKS, "--preload", app="eager:app") as server:
        assert server.wait(60) != 0
        assert "Drop --preload" in server.output()
