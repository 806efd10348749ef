import contextlib
import importlib
import os
import signal
import sys
from collections import Counter

import pytest
from support import ROOT, wait_until, write
from support.servers import free_port, running

import threadctx
from threadctx import devices

pytestmark = pytest.mark.celery

APP = """
    import os, threading, time
    from pathlib import Path
    import celery
    from support import cuda, wait_until
    from threadctx.integrations.celery import load_once, use_gpus

    app = celery.Celery("tasks", broker=os.environ["REDIS"], backend=os.environ["REDIS"])
    app.conf.update(worker_prefetch_multiplier=1, task_acks_late=True)
    use_gpus(app, os.environ.get("DEVICES", "all"))
    if os.environ.get("INITIALIZE"):
        cuda.init()

    @load_once
    def model():
        time.sleep(float(os.environ.get("LOAD_SECONDS", 0)))
        return cuda.alloc()

    class Custom(celery.Task):
        def __call__(self, *args, **kwargs):
            return cuda.uuid(), super().__call__(*args, **kwargs)

    @app.task(base=Custom, bind=True)
    def custom(self):
        return self.request.id

    @app.task
    def where(meeting=None, count=0):
        if meeting:  # so that each worker takes one task
            Path(meeting, f"{os.getpid()}-{threading.get_ident()}").touch()
            wait_until(lambda: len(os.listdir(meeting)) >= count)
        assert cuda.context_of(model()) == cuda.current()
        return os.getpid(), cuda.uuid()
"""


def worker(folder, *options, module="tasks", **env):
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    command = [sys.executable, "-m", "celery", "-A", module, "worker", *quiet, *options]
    return running(*command, folder=folder, env={"C_FORCE_ROOT": "1", **env})


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    port = free_port()
    monkeypatch.setenv("REDIS", f"redis://127.0.0.1:{port}")
    monkeypatch.syspath_prepend(write(tmp_path / "tasks.py", APP).parent)
    redis = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with running(*redis, folder=tmp_path, port=port):
        yield importlib.import_module("tasks")


def on_each_worker(tasks, count, meeting):
    meeting.mkdir()
    results = [tasks.where.delay(str(meeting), count) for _ in range(count)]
    return [result.get(timeout=120) for result in results]


def evenly(each):
    return {gpu.uuid: each for gpu in devices()}


@pytest.mark.simulated_gpus(2)
@pytest.mark.parametrize("pool", ["prefork", "threads", "initialised parent"])
def test_four_workers_split_two_and_two(tasks, tmp_path, pool):
    os.environ["CUDA_VISIBLE_DEVICES"] = "1,0"
    env = {"INITIALIZE": "1"} if " " in pool else {}
    with worker(tmp_path, "-c4", "-P", "prefork" if env else pool, **env):
        places = on_each_worker(tasks, 4, tmp_path / "meeting")
        assert Counter(gpu for _, gpu in places) == evenly(2)
        result = tasks.custom.delay()
        gpu, request = result.get(timeout=60)
        assert (gpu in evenly(2), request) == (True, result.id)
    assert not threadctx.cuda_initialized()


@pytest.mark.simulated_gpus(2)
def test_slow_loading_in_children_replaced_after_every_task(tasks, tmp_path):
    with worker(tmp_path, "-c2", "--max-tasks-per-child=1", LOAD_SECONDS="6") as process:
        places = [result.get(timeout=120) for result in [tasks.where.delay() for _ in range(10)]]
        assert "spawned" not in process.output()
    # A late fork would have failed its task, so the parent stayed clean throughout.
    assert (len({pid for pid, _ in places}), {gpu for _, gpu in places}) == (10, set(evenly(1)))


@pytest.mark.simulated_gpus(2)
def test_a_killed_childs_replacement_gets_its_gpu(tasks, tmp_path):
    with worker(tmp_path, "-c2") as process:
        before = dict(on_each_worker(tasks, 2, tmp_path / "first"))
        victim = next(pid for pid, gpu in before.items() if gpu == devices()[1].uuid)
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: "SIGKILL" in process.output())
        after = dict(on_each_worker(tasks, 2, tmp_path / "second"))
    assert [after[pid] for pid in after.keys() - before.keys()] == [before[victim]]


@pytest.mark.simulated_gpus(4)
def test_two_hosts_serve_one_queue(tasks, tmp_path):
    with contextlib.ExitStack() as hosts:
        for name, gpus in {"a": "0,1", "b": "2,3"}.items():
            hosts.enter_context(worker(tmp_path, "-c2", "-n", name, CUDA_VISIBLE_DEVICES=gpus))
        places = on_each_worker(tasks, 4, tmp_path / "meeting")
    assert Counter(gpu for _, gpu in places) == evenly(1)


@pytest.mark.simulated_gpus(1)
def test_a_set_up_failure_fails_the_task(tasks, tmp_path):
    failing = """
        from celery.signals import worker_process_init
        from threadctx.testing import inject_error
        fault = inject_error("cuDevicePrimaryCtxRetain", 2)
        worker_process_init.connect(lambda **_: fault.__enter__(), weak=False)
    """
    write(tmp_path / "failing.py", failing)
    with worker(tmp_path, "-c1", "--include=failing"):
        with pytest.raises(Exception, match="CUDA_ERROR_OUT_OF_MEMORY"):
            tasks.where.delay().get(timeout=60)
        assert tasks.where.delay().get(timeout=60)[1] == devices()[0].uuid


@pytest.mark.simulated_gpus(1)
def test_an_unknown_device_stops_the_worker(tasks, tmp_path):
    with worker(tmp_path, DEVICES="cuda0,cuda3") as process:
        assert process.wait(60) != 0
        assert "There is no GPU number 3" in process.output()


@pytest.mark.theano
@pytest.mark.any_gpu
@pytest.mark.parametrize("parent", ["clean", "initialised"])
def test_the_theano_example(tmp_path, monkeypatch, parent):
    import celery

    settings = f"""
        broker_url = "filesystem://"
        broker_transport_options = dict.fromkeys(
            ["data_folder_in", "data_folder_out", "control_folder"], {str(tmp_path / "queue")!r}
        )
        result_backend = "file://" + {str(tmp_path)!r}
    """
    (tmp_path / "queue").mkdir()
    monkeypatch.syspath_prepend(write(tmp_path / "settings.py", settings).parent)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("CELERY_CONFIG_MODULE", "settings")
    options, env = ["-c2"], {}
    if parent == "initialised":
        options.append("--include=theano")
        env["THEANO_FLAGS"] = os.environ["THEANO_FLAGS"] + ",device=cuda0"
    with worker(tmp_path, *options, module="celery_theano", **env) as process:
        if parent == "initialised" and celery.VERSION < (5, 7):
            assert process.wait(600) != 0
            assert "upgrade to Celery 5.7" in process.output()
            return
        assert importlib.import_module("celery_theano").row.delay(1).get(timeout=600) == {
            "values": [3, 4, 5],
            "variable": "GpuArraySharedVariable",
            "gpu": devices()[0].uuid,
        }
        assert ("spawned" in process.output()) == (parent == "initialised")
