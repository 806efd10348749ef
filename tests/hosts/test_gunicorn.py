import contextlib
import http.client
import os
import signal
import sys
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from support import wait_until, write
from support.claimants import claims, evenly
from support.faults import CALLS, break_gpus, mend_gpus
from support.servers import free_port, get, running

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
        server.get, server.port = partial(get, port), port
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


APP = """
    import json, os
    from gunicorn.dirty import DirtyApp, get_dirty_client
    from support import cuda
    from support.sticky_errors import cause_sticky_error

    def answer(path):
        if path.startswith("/dirty"):
            return get_dirty_client().execute("faulty:Dirty", "answer", path[6:])
        if path == "/cause_sticky_error":
            cause_sticky_error()
        cuda.alloc()
        variables = list(map(os.environ.get, ["CUDA_VISIBLE_DEVICES", "THEANO_FLAGS", "OWN"]))
        return {"pid": os.getpid(), "gpu": cuda.uuid(), "variables": variables}

    def wsgi(environ, start_response):
        body = json.dumps(answer(environ["PATH_INFO"])).encode()
        start_response("200 OK", [])
        return [body]

    async def asgi(scope, receive, send):
        if scope["type"] == "http":
            body = json.dumps(answer(scope["path"])).encode()
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": body})

    class Dirty(DirtyApp):
        def init(self):
            self.gpu_at_start = cuda.uuid()

        def answer(self, path):
            assert self.gpu_at_start == cuda.uuid()
            return answer(path)
"""
KINDS = {
    "sync": "wsgi",
    "gthread": "wsgi",
    "gevent": "wsgi",
    "asgi": "asgi",
    "uvicorn.workers.UvicornWorker": "asgi",
}


def faulty(folder, *options, app="wsgi"):
    write(folder / "faulty.py", APP)
    return gunicorn(folder, *options, app=f"faulty:{app}")


@pytest.mark.parametrize(
    "kind",
    [
        *(pytest.param(kind, marks=pytest.mark.simulated_gpus(2)) for kind in KINDS),
        pytest.param("gthread", marks=pytest.mark.real_gpu, id="real"),
    ],
)
def test_after_a_poisoning_or_a_kill_every_other_request_succeeds(tmp_path, kind, scale):
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in devices()[:2])
    options = ["-c", recording_config(tmp_path), "-w2", "-k", kind]
    with faulty(tmp_path, *options, app=KINDS[kind]) as server:
        workers = settled_workers(tmp_path, 2)
        for fault in ["cause_sticky_error", "kill"] * scale:
            if fault == "cause_sticky_error":
                assert server.get("/cause_sticky_error") == 500
            else:
                os.kill(victim := min(workers), signal.SIGKILL)
                wait_until(lambda victim=victim: victim not in claims())
            assert 500 not in [server.get() for _ in range(40)]
            wait_until(lambda before=workers: settled_workers(tmp_path, 2) != before)
            workers = settled_workers(tmp_path, 2)
            assert (Counter(workers.values()), claims()) == (evenly(2 // len(devices())), workers)
        assert server.output().count("after an illegal memory access") == scale
        assert "Exception in worker" not in server.output()


@pytest.mark.simulated_gpus(1)
def test_each_driver_call_fails_in_turn(tmp_path):
    config = """
        from support import faults
        from threadctx.integrations import gunicorn

        faults.break_gpus()  # for its short delays
        pre_fork = gunicorn.pre_fork

        def post_fork(server, worker):
            after, at = divmod(worker.age - 1, len(faults.CALLS))
            faults.arm(faults.CALLS[at], after)
            gunicorn.post_fork(server, worker)
    """
    options = "-c", write(tmp_path / "config.py", config), "--max-requests=1"
    with faulty(tmp_path, *options) as server:
        while server.output().count("Booting worker") <= 2 * len(CALLS):
            answer = server.get()
            assert answer == 500 or answer["gpu"] == devices()[0].uuid
        server.terminate()
        assert (server.wait(60), claims()) == (0, {})


@pytest.mark.simulated_gpus(2)
@pytest.mark.parametrize("count", [1, 2])
def test_a_full_gpu_does_not_take_the_server_down(tmp_path, count):
    break_gpus(0)
    with gunicorn(tmp_path, "-c", recording_config(tmp_path), f"-w{count}") as server:
        wait_until(lambda: "cuda0 is set aside: cuDevicePrimaryCtxRetain" in server.output())
        assert {server.get()["gpu"] for _ in range(10)} == {devices()[1].uuid}
        mend_gpus(0)
        assert len(set(settled_workers(tmp_path, count).values())) == count
        logged = [server.output().count(text) for text in ("is set aside", "works again")]
        assert logged == [1, count - 1]


@pytest.mark.simulated_gpus(2)
def test_a_worker_that_waits_for_its_gpu_takes_no_connections(tmp_path):
    def answer():
        link = http.client.HTTPConnection("127.0.0.1", server.port, timeout=20)
        with contextlib.closing(link):
            link.request("GET", "/")
            return link.getresponse().status

    lines = (
        "import os; from threadctx.integrations.gunicorn import *; "
        "from threadctx._gpus import health; "
        "health.wait_for = lambda gpu: gpu in health.failures and not os.path.exists('due')"
    )
    break_gpus(0)
    with gunicorn(
        tmp_path, "-c", recording_config(tmp_path, lines), "-w2", "--reuse-port"
    ) as server:
        wait_until(lambda: server.output().count("Booting worker") == 3)
        settled_workers(tmp_path, 1)
        time.sleep(0.5)  # the third worker reaches its hook
        assert {answer() for _ in range(40)} == {200}
        mend_gpus(0)
        (tmp_path / "due").touch()
        wait_until(lambda: server.get()["gpu"] == devices()[0].uuid)


@pytest.mark.simulated_gpus(2)
def test_the_split_survives_scaling(tmp_path):
    with gunicorn(tmp_path, "-c", recording_config(tmp_path), "-w2") as server:
        os.kill(oldest := min(settled_workers(tmp_path, 2)), signal.SIGKILL)
        settled_workers(tmp_path, 2, without=[oldest])
        for change, count in [(signal.SIGTTIN, 3), (signal.SIGTTOU, 2)] * 2:
            server.send_signal(change)
            assert len(set(settled_workers(tmp_path, count).values())) == 2


@pytest.mark.simulated_gpus(3)
def test_numbers(tmp_path):
    lines = "from threadctx.integrations.gunicorn import make_hooks; "
    lines += "pre_fork, post_fork = make_hooks(2, numbers=True)"
    with faulty(tmp_path, "-c", recording_config(tmp_path, lines)) as server:
        answer = server.get()
        assert (answer["variables"][0], answer["gpu"]) == ("2", devices()[2].uuid)


@pytest.mark.simulated_gpus(3)
def test_the_env_option_and_the_hosts_other_claims(tmp_path):
    uuids = [gpu.uuid for gpu in devices()]
    settings = ["CUDA_VISIBLE_DEVICES=2,1", "THEANO_FLAGS=floatX=float16", "OWN=a=b"]
    options = ["-c", HOOKS, *(f"--env={setting}" for setting in settings)]
    with faulty(tmp_path, *options) as first:
        assert first.get()["variables"] == [uuids[2], "floatX=float16,device=cuda0", "a=b"]
        with faulty(tmp_path, *options) as second:
            assert second.get()["gpu"] == uuids[1]


@pytest.mark.simulated_gpus(3)
def test_dirty_workers_get_gpus_and_are_replaced(tmp_path):
    lines = "import threadctx.integrations.gunicorn as g; pre_fork, post_fork = g.make_hooks('1,2')"
    options = ["-c", recording_config(tmp_path, lines), "--dirty-app=faulty:Dirty"]

    def dirty_workers():
        answers = [server.get("/dirty/") for _ in range(4)]
        found = {} if 500 in answers else {each["pid"]: each["gpu"] for each in answers}
        return len(found) == 2 and found

    with faulty(tmp_path, *options, "--dirty-workers=2", f"--name=test-{os.getpid()}") as server:
        before = wait_until(dirty_workers)
        assert sorted(before.values()) == [gpu.uuid for gpu in devices()[1:]]
        assert server.get("/dirty/cause_sticky_error") == 500
        after = wait_until(dirty_workers)
        assert (after != before, sorted(after.values())) == (True, sorted(before.values()))


@pytest.mark.simulated_gpus(1)
def test_half_of_the_hooks_is_refused(tmp_path):
    config = write(tmp_path / "config.py", "from threadctx.integrations.gunicorn import post_fork")
    with gunicorn(tmp_path, "-c", config) as server:
        assert server.wait(60) != 0
        assert "needs its pre_fork" in server.output()


@pytest.mark.simulated_gpus(1)
@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_a_request_that_a_leaving_worker_had_accepted_gets_503(tmp_path, kind):
    options = ["-c", recording_config(tmp_path), "-k", kind, "--keep-alive=60"]
    with faulty(tmp_path, *options, app=KINDS[kind]) as server, contextlib.ExitStack() as stack:
        (pid,) = settled_workers(tmp_path, 1)
        clients = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(4)]
        for client in clients:
            stack.callback(client.close)
            client.request("GET", "/")
            client.getresponse().read()
        os.kill(pid, signal.SIGSTOP)  # so that it finds all the requests waiting at once
        wait_until(lambda: "(stopped)" in Path(f"/proc/{pid}/status").read_text())
        for client in clients:
            client.request("GET", "/cause_sticky_error")
        os.kill(pid, signal.SIGCONT)
        answers = [stack.enter_context(client.getresponse()) for client in clients]
        seen = Counter((each.status, each.getheader("Retry-After")) for each in answers)
    assert seen == {(500, None): 1, (503, "1"): 3}
