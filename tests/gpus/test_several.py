"""Claims of several GPUs, and claims of every kind together."""

import contextlib
import fcntl
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time

import pytest
from support import cuda, program, python, wait_until, write
from support.claimants import Claimants, claims
from support.servers import free_port

import threadctx
from threadctx import DeviceError, GpuProcessPoolExecutor, borrow_gpu, claim_gpu, devices
from threadctx._cli.main import main
from threadctx._gpus import waiting

CLAIM = ["-m", "threadctx", "claim"]


@pytest.mark.simulated_gpus(4)
def test_all_or_none():
    uuids = [gpu.uuid for gpu in devices()]
    with Claimants() as others:
        others.start(devices=1)
        others.wait_for(1)
        with pytest.raises(TimeoutError):
            claim_gpu(count=4, per_gpu=1, timeout=0.05)
        with pytest.raises(DeviceError, match="5 GPUs can never be claimed from a list of 4"):
            claim_gpu(count=5)
        assert len(claims()) == 1
        first = claim_gpu(count=3, per_gpu=1, numbers=True)
        assert (os.environ["CUDA_VISIBLE_DEVICES"], first.device) == ("0,2,3", 0)
        assert [gpu.uuid for gpu in devices()] == [uuids[n] for n in (0, 2, 3)]
    with pytest.raises(DeviceError, match="Give count=4 in its first claim"):
        claim_gpu(count=4)


@pytest.mark.simulated_gpus(2)
def test_a_large_job_is_not_starved_unless_it_is_stopped(monkeypatch):
    monkeypatch.setattr(waiting, "_PERIOD_SECONDS", 1)
    with Claimants() as crowd:
        first, second = crowd.start(per_gpu=1), crowd.start(per_gpu=1)
        crowd.wait_for(2)
        large = crowd.start(per_gpu=1, count=2)
        time.sleep(0.5)
        small = crowd.start(per_gpu=1)
        crowd.kill(first)
        time.sleep(0.5)
        assert list(crowd.listen()) == [second]
        os.kill(large, signal.SIGSTOP)
        assert small in crowd.wait_for(2)
        os.kill(large, signal.SIGCONT)
        crowd.kill(second), crowd.kill(small)
        assert list(crowd.wait_for(1)) == [large]


@pytest.mark.simulated_gpus(3)
def test_a_commands_processes_spread_over_its_gpus():
    source = """
from support.claimants import Claimants
with Claimants() as ranks:
    ranks.start(per_gpu=1), ranks.start(per_gpu=1)
    print(*sorted(ranks.wait_for(2).values()))
"""
    done = python(*CLAIM, "--devices=2,1", "--count=2", "--", sys.executable, "-c", source)
    assert done.stdout.split() == [gpu.uuid for gpu in devices()[1:]]


@pytest.mark.simulated_gpus(1)
def test_a_command_that_closes_every_descriptor_keeps_its_claim():
    source = "import os; os.closerange(3, 4096); print(flush=True); input()"
    command = [sys.executable, *CLAIM, "--", sys.executable, "-c", source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        assert list(claims()) == [job.pid]
        job.kill()
    wait_until(lambda: not claims(), 5)


def own_setting():
    return os.environ["CUDA_VISIBLE_DEVICES"], claim_gpu(per_gpu=1, timeout=0)(cuda.uuid)()


@pytest.mark.simulated_gpus(4)
def test_process_pools_make_claims_and_read_them():
    uuids = [gpu.uuid for gpu in devices()]
    with GpuProcessPoolExecutor(2) as first, GpuProcessPoolExecutor(2, numbers=True) as second:
        pids = [future.result() for future in first.broadcast(os.getpid)]
        assert sorted(map(claims().get, pids)) == uuids[:2]
        answers = sorted(future.result() for future in second.broadcast(own_setting))
        assert answers == [("2", uuids[2]), ("3", uuids[3])]
    assert claims() == {}


@pytest.mark.simulated_gpus(2)
def test_a_late_claim_says_who_started_cuda():
    for start, expected in [
        ("threadctx.driver.primary_context(0)", "started at <string>, line 3"),
        ("cuda.init()", "threadctx run --watch"),
        ("watch = threadctx.watch('all'); cuda.init()", '"<string>", line 3'),
    ]:
        source = f"import threadctx\nfrom support import cuda\n{start}\nthreadctx.claim_gpu(1)"
        said = program(source).stderr
        assert ("cannot hide the other GPUs" in said, expected in said) == (True, True), said


@pytest.mark.simulated_gpus(2)
def test_a_claim_that_fails_as_a_task_fails_alone():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        with pytest.raises(DeviceError):
            pool.apply_async(claim_gpu, [7]).get(30)
        assert pool.apply_async(abs, [-1]).get(30) == 1


@pytest.mark.simulated_gpus(4)
@pytest.mark.once
def test_mixed_jobs_under_random_kills(tmp_path, scale):
    """Each job locks a file for each of its GPUs, so that sharing one cannot go unseen."""
    chance = random.Random(33)
    devices()  # the forks remember the answer

    def work(uuids):
        with contextlib.ExitStack() as files:
            for uuid in uuids:
                file = files.enter_context(open(tmp_path / uuid, "w"))
                # A killed job's locks all go within a moment.
                wait_until(lambda file=file: try_lock(file), 0.04)
            time.sleep(0.06)

    def try_lock(file):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB) is None

    def borrow():
        borrow_gpu()(lambda: work([cuda.uuid()]))()

    def claim():
        claim_gpu(count=count, per_gpu=1)
        work(gpu.uuid for gpu in devices())

    def command():
        script = f"exec flock -w 0.04 {tmp_path}/$CUDA_VISIBLE_DEVICES sleep 0.06"
        main(["claim", "--per-gpu=1", "--", "sh", "-c", script])

    def pool():
        """Its workers have no cap, so they get GPUs of their own."""
        claim_gpu(per_gpu=1)
        with GpuProcessPoolExecutor() as workers:
            work([workers.submit(cuda.uuid).result()])

    jobs, statuses = [], []
    for _ in range(200 * scale):
        job, count = (
            chance.choices([borrow, claim, command, pool], [9, 9, 9, 1])[0],
            chance.randint(1, 3),
        )
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                job()
                os._exit(0)
            finally:
                os._exit(1)
        jobs.append(pid)
        if chance.random() < 0.15:
            time.sleep(0.01)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(chance.choice(jobs), signal.SIGKILL)
        while len(jobs) > 12:
            pid, status = os.wait()
            jobs.remove(pid)
            statuses.append(status)
    statuses += [os.waitpid(pid, 0)[1] for pid in jobs]
    assert set(statuses) == {0, signal.SIGKILL}
    wait_until(lambda: not threadctx.report()["claims"], 5)


@pytest.mark.torch
@pytest.mark.simulated_gpus(3)
def test_torchrun_under_a_claim(tmp_path):
    source = """
        import os, threadctx, torch.distributed as group
        group.init_process_group("gloo")
        gpus = [None, None]
        group.all_gather_object(gpus, threadctx.devices()[int(os.environ["LOCAL_RANK"])].uuid)
        if group.get_rank() == 0:
            print(*gpus, len(threadctx.report()["claims"]))
        group.destroy_process_group()
    """
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run = [
        "torchrun",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--nproc-per-node=2",
    ]
    with borrow_gpu(0):
        done = python(
            *CLAIM, "--count=2", "--per-gpu=1", *run, write(tmp_path / "train.py", source)
        )
    assert done.stdout.split()[-3:] == [devices()[1].uuid, devices()[2].uuid, "3"]
