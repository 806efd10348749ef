"""One bad GPU, or one bad task, does not take the rest with it."""

import asyncio
import contextlib
import copy
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest
from support import cuda, in_fork, program, python, wait_until, write
from support.claimants import Claimants, claims, evenly
from support.faults import CALLS, arm, break_gpus, mend_gpus
from support.servers import running
from support.sticky_errors import cause_sticky_error, look_up

import threadctx
from threadctx import (
    DeviceError,
    DriverError,
    GpuProcessPoolExecutor,
    GpuThreadPoolExecutor,
    borrow_gpu,
    devices,
    failing_gpus,
    gpu_context,
)
from threadctx._gpus import health
from threadctx.integrations import asgi, wsgi
from threadctx.testing import inject_error, simulated_env


def work():
    time.sleep(0.002)
    return cuda.uuid()


@contextlib.contextmanager
def through_threads(call):
    with ThreadPoolExecutor(12) as clients:
        yield lambda: clients.submit(call)


def through_asgi(gpus):
    async def inner(scope, receive, send):
        await asyncio.sleep(0.002)
        scope["gpu"] = cuda.uuid()

    def call():
        asyncio.run(app(scope := {"type": "http"}, None, None))
        return scope["gpu"]

    app = asgi.GpuMiddleware(inner, gpus)
    return through_threads(call)


def through_wsgi(gpus):
    app = wsgi.GpuMiddleware(lambda *_: [work()], gpus)
    return through_threads(lambda: app({}, None)[0])


def through_borrowing(gpus):
    return through_threads(borrow_gpu(gpus, per_gpu=4)(work))


@contextlib.contextmanager
def through_a_thread_pool(gpus):
    with GpuThreadPoolExecutor(8, devices=gpus) as pool:
        yield lambda: pool.submit(work)


@contextlib.contextmanager
def through_a_process_pool(gpus):
    with GpuProcessPoolExecutor(devices=gpus) as pool:
        yield lambda: pool.submit(cuda.uuid)


IN_PROCESS = [through_asgi, through_wsgi, through_borrowing, through_a_thread_pool]
ways = pytest.mark.parametrize("way", [*IN_PROCESS, through_a_process_pool])


def served(submit, count=100):
    return {future.result(60) for future in [submit() for _ in range(count)]}


@ways
@pytest.mark.simulated_gpus(4)
def test_a_failing_gpu_is_set_aside_and_returns(way, caplog):
    uuids = {gpu.uuid for gpu in devices()}
    break_gpus(1)
    with way("all") as submit:
        seen = set()
        wait_until(lambda: seen.update(served(submit)) or (len(seen) == 3 and failing_gpus()))
        time.sleep(0.3)
        assert served(submit) | seen == uuids - {devices()[1].uuid}
        assert "UNAVAILABLE" in failing_gpus()[1]
        report = threadctx.report()
        assert [each["device"] for each in report["failing_gpus"]] == [1]
        assert "cuda1 is set aside" in str(report["findings"])
        mend_gpus(1)
        wait_until(lambda: devices()[1].uuid in served(submit))
    assert failing_gpus() == {}
    assert (caplog.text.count("is set aside"), caplog.text.count("works again")) == (1, 1)


@pytest.mark.parametrize("way", IN_PROCESS)
@pytest.mark.simulated_gpus(8)
def test_nothing_fails_with_one_bad_gpu_of_eight(way):
    break_gpus(0)
    with way("all") as submit:
        assert devices()[0].uuid not in served(submit, 400)


@ways
@pytest.mark.simulated_gpus(3)
def test_with_no_gpu_left_callers_hear_each_cause(way):
    break_gpus(0, 1)
    for gpus, text in [([0, 1], "Every GPU.*cuda0: .*UNAVAILABLE.*cuda1: "), ([1], "^cuDevice")]:
        with way(gpus) as submit:
            for future in [submit() for _ in range(30)]:
                with pytest.raises(DriverError, match=text):
                    future.result(60)
    with pytest.raises(DriverError, match="UNAVAILABLE"), gpu_context(1):
        pass
    assert not cuda.has_primary(2)


@pytest.mark.simulated_gpus(2)
def test_the_users_own_errors_set_nothing_aside():
    with GpuThreadPoolExecutor(1, devices=[0, 1]) as pool:
        break_gpus(1)
        assert "gave 2" in str(pool.submit(cuda.alloc, 1 << 45).exception())
        assert isinstance(pool.submit(gpu_context(1).__enter__).exception(), DriverError)
    assert failing_gpus() == {}


@pytest.mark.simulated_gpus(2)
def test_a_worker_that_moves_is_initialised_on_each_gpu():
    own = threading.local()
    break_gpus(0)
    start = lambda: setattr(own, "gpu", cuda.uuid())  # noqa: E731
    with GpuThreadPoolExecutor(1, initializer=start, devices="all") as pool:
        assert pool.submit(lambda: (own.gpu, cuda.uuid())).result() == (devices()[1].uuid,) * 2
        with ThreadPoolExecutor(1, initializer=threadctx.make_initializer("all")) as plain:
            assert plain.submit(cuda.uuid).result() == devices()[1].uuid
        mend_gpus(0)
        wait_until(lambda: pool.submit(cuda.uuid).result() == devices()[0].uuid)
        assert pool.submit(lambda: own.gpu).result() == devices()[0].uuid


@pytest.mark.simulated_gpus(3)
def test_claims_do_not_drain_into_a_failing_gpu():
    uuids = [gpu.uuid for gpu in devices()]
    break_gpus(0)
    command = ["-m", "threadctx", "claim", "printenv", "CUDA_VISIBLE_DEVICES"]
    assert python(*command).stdout.strip() == uuids[1]
    with Claimants() as crowd:
        for _ in range(6):
            crowd.start(per_gpu=1)
        crowd.wait_for(2)
        time.sleep(1)
        assert sorted(crowd.listen().values()) == uuids[1:]
        mend_gpus(0)
        assert sorted(crowd.wait_for(3).values()) == uuids
    break_gpus(0, 1, 2)
    assert "Every GPU" in python(*command, status=125).stderr


@pytest.mark.simulated_gpus(3)  # a process cannot be narrowed to one part of the split GPU
def test_a_process_that_is_spoilt_or_dies_fails_one_task():
    with GpuProcessPoolExecutor() as pool:
        first = {future.result() for future in pool.broadcast(os.getpid)}
        bad = [pool.submit(cause_sticky_error), pool.submit(os._exit, 3)]
        good = [pool.submit(cuda.try_alloc) for _ in range(200)]
        assert bad[0].result() is None
        assert "status 3" in str(bad[1].exception())
        assert isinstance(bad[1].exception(), BrokenProcessPool)
        assert [future.result() for future in good] == [0] * 200
        last = {future.result() for future in pool.broadcast(os.getpid)}
        assert (len(first & last), Counter(claims().values())) == (1, evenly(1))
        os.kill(victim := last.pop(), signal.SIGKILL)  # while it is idle
        wait_until(lambda: victim not in [each.pid for each in multiprocessing.active_children()])
        assert [future.exception() for future in pool.broadcast(int)] == [None] * 3
    assert (claims(), multiprocessing.active_children(), failing_gpus()) == ({}, [], {})


@pytest.mark.real_gpu
def test_a_real_assert_fails_its_own_task_alone():
    with GpuProcessPoolExecutor(3, devices=0) as pool:
        bad = [pool.submit(look_up, 99), pool.submit(look_up, 99, waits=False)]
        assert list(pool.map(look_up, [1] * 200)) == [1] * 200
        assert ["device-side assert" in str(future.exception()) for future in bad] == [True] * 2


def fail_to_start(folder):
    (folder / str(os.getpid())).touch()
    if not (folder / "mended").exists():
        raise LookupError("no weights")


def test_failures_at_start_up_back_off(tmp_path):
    with GpuProcessPoolExecutor(
        1, devices="cpu", initializer=fail_to_start, initargs=[tmp_path]
    ) as pool:
        started = time.monotonic()
        while time.monotonic() - started < 2:
            assert "no weights" in str(pool.submit(int).exception(60))
        assert len(os.listdir(tmp_path)) <= 3
        (tmp_path / "mended").touch()
        wait_until(lambda: pool.submit(int).exception(60) is None)


def test_workers_are_replaced_after_several_tasks():
    with GpuProcessPoolExecutor(2, devices="cpu", max_tasks_per_child=2) as pool:
        pids = Counter(future.result(60) for future in [pool.submit(os.getpid) for _ in range(10)])
    assert max(pids.values()) == 2


@pytest.mark.simulated_gpus(3)
def test_a_workers_name_is_only_text():
    with GpuProcessPoolExecutor(devices=2) as pool:
        pool.submit(int).result()
        assert [type(copy.deepcopy(each.name)) for each in multiprocessing.active_children()] == [
            str
        ]
    assert (len(devices()), threadctx.cuda_initialized()) == (3, False)


def test_ctrl_c_during_a_broadcast_ends_the_program(tmp_path):
    source = """
        import signal, time, threadctx

        def busy():
            print("busy", flush=True)
            time.sleep(600)

        signal.signal(signal.SIGINT, signal.default_int_handler)
        if __name__ == "__main__":
            with threadctx.GpuProcessPoolExecutor(2, devices="cpu") as pool:
                [future.result() for future in pool.broadcast(int)]
                pool.submit(busy)
                [future.result() for future in pool.broadcast(time.sleep, 600)]
    """
    with running(sys.executable, write(tmp_path / "main.py", source), folder=tmp_path) as main:
        wait_until(lambda: "busy" in main.output())
        os.kill(main.pid, signal.SIGINT)
        time.sleep(0.2)
        os.killpg(main.pid, signal.SIGINT)
        assert main.wait(30) == -signal.SIGINT


@pytest.mark.parametrize("way", IN_PROCESS)
@pytest.mark.simulated_gpus(2)
@pytest.mark.once
@pytest.mark.filterwarnings("ignore::threadctx.StackRepairedWarning")
def test_each_driver_call_fails_in_turn(way):
    def outcome(submit):
        try:
            return submit().exception(30)
        except DriverError as error:
            return error

    def trial(call, after):
        with way([0, 1]) as submit:
            with inject_error(call, 999, after=after) as fault:
                errors = [error for _ in range(4) if (error := outcome(submit))]
            assert {type(error) for error in errors} <= {DriverError, AssertionError}, errors
            assert len(errors) <= fault.raised
            health.forget()
            wait_until(lambda: len(served(submit, 16)) == 2, 10)  # no seat was lost
        assert (claims(), threadctx.report()["threads"], cuda.stack()) == ({}, [], [])

    devices()
    for call, after in itertools.product(CALLS, range(4)):
        assert (call, after, in_fork(lambda: trial(call, after))) == (call, after, None)  # noqa: B023


@pytest.mark.simulated_gpus(1)
def test_each_driver_call_fails_in_turn_in_a_worker_process():
    with GpuProcessPoolExecutor() as pool:
        for call, after in itertools.product(CALLS[4:], range(4)):
            futures = [pool.submit(arm, call, after), *(pool.submit(int) for _ in range(6))]
            errors = [error for future in futures if (error := future.exception(30))]
            assert [type(error) for error in errors] in ([], [DriverError]), (call, after, errors)
    assert (claims(), multiprocessing.active_children()) == ({}, [])


@pytest.mark.simulated_gpus(2)
def test_a_gpu_that_vanishes_after_it_was_listed_is_set_aside():
    with GpuProcessPoolExecutor(2) as pool:
        os.environ["THREADCTX_SIMULATED_GPUS"] = "1"  # for the workers
        futures = [pool.submit(cuda.uuid) for _ in range(10)]
        assert {future.result(60) for future in futures} == {devices()[0].uuid}
        wait_until(lambda: list(failing_gpus()) == [1], 20)


@pytest.mark.simulated_gpus(1)
def test_a_driver_that_cannot_start_is_not_blamed_on_a_fork():
    source = """
        import threadctx
        from threadctx.testing import inject_error
        with inject_error("cuInit", 3, times=9):
            assert not threadctx.cuda_initialized()
            threadctx.bind_thread(0)
    """
    assert "DriverError: cuInit failed" in program(source, status=1).stderr


@pytest.mark.any_gpu
def test_a_misspelt_device_order_is_named():
    os.environ.update(CUDA_DEVICE_ORDER="pci_bus_id", CUDA_VISIBLE_DEVICES="0")
    (finding,) = threadctx.report()["findings"]
    assert "CUDA_DEVICE_ORDER='pci_bus_id'" in finding["problem"]
    with pytest.raises(DeviceError, match="CUDA_DEVICE_ORDER"):
        threadctx.bind_thread(0)
    assert cuda.call("cuInit", 0) == 101


def test_absurd_input_works_or_is_refused_at_once():
    with pytest.raises(DeviceError, match="Name each GPU once"):
        GpuThreadPoolExecutor(devices=itertools.cycle([0, 1]))
    env = simulated_env(2) | {"THREADCTX_LIST_TIMEOUT": "9e99"}
    script = 'ulimit -n 32; "$0" -m threadctx claim printenv CUDA_VISIBLE_DEVICES'
    assert subprocess.check_output(["sh", "-c", script, sys.executable], env=env)[:4] == b"GPU-"
