import contextlib
import importlib
import itertools
import os
import signal
import sys
from collections import Counter

import pytest
from support import ROOT, wait_until, write
from support.claimants import claims, evenly
from support.faults import CALLS, break_gpus, mend_gpus
from support.servers import free_port, running

import threadctx
from threadctx import devices

pytestmark = pytest.mark.celery

APP = """
    import os, threading, time
    from pathlib import Path
    import celery
    from celery import signals
    from support import cuda, faults, wait_until
    from support.sticky_errors import cause_sticky_error
    from threadctx import claim_gpu, driver, gpu_context
    from threadctx.integrations.celery import load_once, use_gpus

    app = celery.Celery("tasks", broker=os.environ["REDIS"], backend=os.environ["REDIS"])
    app.conf.update(worker_prefetch_multiplier=1, task_acks_late=True)
    use_gpus(app, os.environ.get("DEVICES", "all"), numbers="NUMBERS" in os.environ)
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

    @app.task
    def fault(is_caught=False):
        cause_sticky_error()
        assert is_caught

    @app.task
    def allocate():
        cuda.alloc()

    @app.task
    def arm(call, after):
        faults.arm(call, after)

    @app.task
    def visible():
        return os.environ["CUDA_VISIBLE_DEVICES"], cuda.uuid()

    @app.task
    def claimed():
        return claim_gpu(per_gpu=1, timeout=0)(cuda.uuid)()

    def note(event):
        with open("notes", "a") as notes:
            print(event, cuda.current() and cuda.uuid(), file=notes)

    class Hooked(celery.Task):
        def before_start(self, *args):
            note("before_start")
        def on_failure(self, *args):
            note("on_failure")
        def after_return(self, *args):
            note("after_return")

    @app.task
    def inner():
        return driver.get_device()

    @app.task(base=Hooked)
    def outer(other):
        own = driver.get_device()
        with gpu_context(other):
            seen = [inner(), inner.apply().result, custom.run(), driver.get_device()]
        raise LookupError(seen == [other, other, None, other] and driver.get_device() == own)

    def note_signal(signal, sender, **details):
        if getattr(sender, "name", "tasks.outer") == "tasks.outer":
            note(signal.name)

    for name in os.environ.get("NOTED", "").split():
        getattr(signals, name).connect(note_signal)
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
        places = [result.get(timeout=120) for result in [tasks.where.delay() for _ in range(4)]]
        assert "spawned" not in process.output()
    # A late fork would have failed its task, so the parent stayed clean throughout.
    assert (len({pid for pid, _ in places}), {gpu for _, gpu in places}) == (4, set(evenly(1)))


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


@pytest.mark.simulated_gpus(2)
@pytest.mark.parametrize("pool", ["prefork", "threads", "solo"])
def test_hooks_run_bound_and_a_called_task_keeps_the_scope(tasks, tmp_path, pool):
    signals = ["task_prerun", "task_failure", "task_postrun"]
    signals += ["worker_process_init"] * (pool == "solo")
    with worker(tmp_path, "-c1", "-P", pool, DEVICES="cuda1", NOTED=" ".join(signals)):
        with pytest.raises(LookupError, match="True"):
            tasks.outer.delay(0).get(timeout=120)
        wait_until(lambda: "task_postrun" in (tmp_path / "notes").read_text())
    notes = dict(line.split() for line in (tmp_path / "notes").read_text().splitlines())
    events = [*signals, "before_start", "on_failure", "after_return"]
    assert notes == dict.fromkeys(events, devices()[1].uuid)


@pytest.mark.simulated_gpus(4)
def test_workers_on_one_host_share_its_gpus(tasks, tmp_path):
    with worker(tmp_path, "-c2", "-n", "a"), worker(tmp_path, "-c1", "-n", "b"):
        with worker(tmp_path, "-P", "solo", "-n", "c"):
            places = dict(on_each_worker(tasks, 4, tmp_path / "meeting"))
            assert (Counter(places.values()), claims()) == (evenly(1), places)


@pytest.mark.simulated_gpus(2)
def test_autoscaling_stays_even(tasks, tmp_path):
    def children(count, without=None):
        """A claim bears the parent's number until its child has started."""
        return wait_until(
            lambda: len(now := claims()) == count and not {process.pid, without} & set(now) and now
        )

    with worker(tmp_path, "--autoscale=4,4") as process:
        assert tasks.claimed.delay().get(timeout=120) in children(4).values()
        # Celery ends its oldest children first. Make those the two on one GPU.
        for victim in [pid for pid, gpu in children(4).items() if gpu == devices()[1].uuid]:
            os.kill(victim, signal.SIGKILL)
            assert Counter(children(4, without=victim).values()) == evenly(2)
        for count in (2, 4):
            tasks.app.control.autoscale(count, count)
            assert Counter(children(count).values()) == evenly(count // 2)
            places = on_each_worker(tasks, count, tmp_path / f"{count}")
            assert dict(places) == children(count)
        assert "Traceback" not in process.output()


@pytest.mark.simulated_gpus(2)
def test_a_poisoned_child_is_replaced_and_no_other_task_fails(tasks, tmp_path, scale):
    with worker(tmp_path, "-c2") as process:
        first = dict(on_each_worker(tasks, 2, tmp_path / "first"))
        for turn in range(2 * scale):
            fault = tasks.fault.delay(is_caught=turn % 2)
            others = [tasks.allocate.delay() for _ in range(40)]
            assert [each.get(timeout=120) for each in others] == [None] * 40
            assert type(fault.get(timeout=120, propagate=False)) is (
                type(None) if turn % 2 else AssertionError
            )
        last = dict(on_each_worker(tasks, 2, tmp_path / "last"))
        assert (Counter(last.values()), claims()) == (evenly(1), last)
        assert last != first
        assert process.output().count("after an illegal memory access") == 2 * scale


@pytest.mark.simulated_gpus(1)
def test_a_poisoned_worker_with_no_children_stops(tasks, tmp_path):
    for pool in ("solo", "threads"):
        with worker(tmp_path, "-c1", "-P", pool) as process:
            tasks.fault.delay(is_caught=True).get(timeout=120)
            assert process.wait(120) == os.EX_SOFTWARE
            assert "after an illegal memory access" in process.output()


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
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_each_driver_call_fails_in_turn(tasks, tmp_path, pool):
    with worker(tmp_path, "-c1", "-P", pool) as process:
        for call, after in itertools.product(CALLS[4:], range(3)):
            sent = [tasks.arm.delay(call, after), *(tasks.inner.delay() for _ in range(4))]
            outcomes = [each.get(60, propagate=False) for each in sent]
            errors = [each for each in outcomes if each not in (0, None)]
            assert ["CUDA_ERROR_UNKNOWN" in str(each) for each in errors] in ([], [True]), outcomes
        process.terminate()
        assert (process.wait(60), claims()) == (0, {})


@pytest.mark.simulated_gpus(4)
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_failing_gpu_does_not_eat_the_queue_and_returns(tasks, tmp_path, pool):
    def outcomes():
        return [
            each.get(120, propagate=False) for each in [tasks.where.delay() for _ in range(100)]
        ]

    break_gpus(1)
    with worker(tmp_path, "-c4", "-P", pool) as process:
        failures = []
        while "cuda1 is set aside" not in process.output():
            failures += [each for each in outcomes() if isinstance(each, Exception)]
        assert failures == []
        mend_gpus(1)
        wait_until(lambda: devices()[1].uuid in [gpu for _, gpu in outcomes()])
        assert [process.output().count(text) for text in ("set aside", "works again")] == [1, 1]


@pytest.mark.simulated_gpus(2)
def test_with_every_gpu_failing_callers_hear_each_cause(tasks, tmp_path):
    break_gpus(0, 1)
    with worker(tmp_path, "-c2"):
        wait_until(lambda: "Every GPU" in str(tasks.where.delay().get(120, propagate=False)))


@pytest.mark.simulated_gpus(3)
def test_numbers(tasks, tmp_path):
    with worker(tmp_path, "-c1", NUMBERS="1", CUDA_VISIBLE_DEVICES=devices()[2].uuid):
        assert tasks.visible.delay().get(120) == ["2", devices()[2].uuid]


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
