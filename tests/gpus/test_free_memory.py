import ctypes
import dataclasses
import os
import subprocess
import sys
import threading

import pytest
from support import ROOT, cuda, in_fork, python, wait_until
from support.claimants import Claimants, claims

import threadctx
from threadctx import DeviceError, ThreadCtxError, claim_gpu, devices
from threadctx._gpus import free_memory

GIB = 1 << 30
STRANGER = threadctx.Device(0, "H100", "GPU-fe6a", "", GIB)


@pytest.fixture
def use(tmp_path):
    """Gives simulated GPUs an NVML, and returns a function that sets the GiB in use on each."""
    if not threadctx.report()["simulator"]:
        return None
    library, source = tmp_path / "libnvidia-ml.so.1", ROOT / "tests" / "support" / "nvml.c"
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *options, "-o", library, source], check=True)
    ctypes.CDLL(str(library))
    os.environ["LD_LIBRARY_PATH"] += f":{tmp_path}"
    os.environ["THREADCTX_SIMULATED_USED_MEMORY"] = str(tmp_path / "used")

    def use(*gibibytes):
        (tmp_path / "new").write_text(" ".join(str(each * GIB) for each in gibibytes))
        (tmp_path / "new").rename(tmp_path / "used")

    return use


def test_sizes():
    for size, spellings in {
        8 * GIB: ["8GiB", " 8 gib ", "8G", "8Gi", "8192MiB", 8 * GIB, f"{8 * GIB}"],
        8 * 10**9: ["8GB", "8  gb", "8000 MB", 8e9, "8e9"],
        GIB // 2: ["0.5GiB", ".5g", "512M"],
        100: ["100B", "100 bytes"],
    }.items():
        assert set(map(free_memory.parse_size, spellings)) == {size}


def test_without_nvidias_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(ThreadCtxError, match="pip install nvidia-ml-py"):
        free_memory.Meter().free([STRANGER])
    assert free_memory.for_ties([STRANGER, dataclasses.replace(STRANGER, index=1)]) == {}


@pytest.mark.pynvml
@pytest.mark.simulated_gpus(3)
def test_a_claim_waits_for_memory(use, caplog):
    uuids = [gpu.uuid for gpu in devices()]
    os.environ["CUDA_VISIBLE_DEVICES"] = "2,1"
    use(0, 8, 9)
    assert in_fork(lambda: (claim_gpu(min_free_memory="8GiB"), cuda.uuid())[1]) == uuids[1]
    with pytest.raises(TimeoutError, match=r"7\.0 GiB free of the 10\.0 GiB wanted.*8\.0 GiB free"):
        claim_gpu(min_free_memory="10GiB", timeout=0)
    with pytest.raises(DeviceError, match=r"largest has 16\.0 GiB"):
        claim_gpu(min_free_memory="17GiB")
    assert (threadctx.cuda_initialized(), claims()) == (False, {})
    command = ["--min-free-memory", "8 GiB", "printenv", "CUDA_VISIBLE_DEVICES"]
    assert python("-m", "threadctx", "claim", *command).stdout.strip() == uuids[1]
    freer = threading.Thread(target=lambda: (wait_until(lambda: caplog.text), use(0, 8, 2)))
    freer.start()
    claim_gpu(min_free_memory=10 * GIB)
    freer.join()
    assert cuda.uuid() == uuids[2]


@pytest.mark.pynvml
@pytest.mark.simulated_gpus(1)
def test_nvmls_errors_are_explained(use):
    with pytest.raises(ThreadCtxError, match=r"\(Not Found\).*nvidia-smi"):
        free_memory.Meter().free([STRANGER])


@pytest.mark.pynvml
@pytest.mark.simulated_gpus(3)
def test_among_equals_the_emptiest_gpu_is_taken(use):
    uuids = [gpu.uuid for gpu in devices()]
    use(15, 2, 8)
    with threadctx.borrow_gpu() as first, threadctx.GpuProcessPoolExecutor(1) as pool:
        assert (first.device, pool.submit(cuda.uuid).result()) == (1, uuids[2])
        assert (
            python("-m", "threadctx", "claim", "printenv", "CUDA_VISIBLE_DEVICES").stdout.strip()
            == uuids[0]
        )


@pytest.mark.pynvml
@pytest.mark.any_gpu
def test_jobs_that_start_together_do_not_count_the_same_memory(use, monkeypatch):
    most = int(free_memory.Meter().free(devices())[devices()[0]] * 0.6)
    with Claimants() as others:
        others.start(devices=0, min_free_memory=most)
        others.wait_for(1)
        with pytest.raises(TimeoutError, match="promised to jobs that are starting"):
            claim_gpu(0, min_free_memory=most, timeout=0)
        monkeypatch.setattr(free_memory, "_PROMISE_SECONDS", 0)
        claim_gpu(0, min_free_memory=most // 10, timeout=0)


@pytest.mark.pynvml
@pytest.mark.simulated_gpus(1)
def test_memory_that_a_job_has_taken_is_not_counted_twice(use):
    with Claimants() as others:
        holder = others.start(min_free_memory=6 * GIB)
        others.wait_for(1)
        use(6)
        with pytest.raises(TimeoutError):
            claim_gpu(min_free_memory=6 * GIB, timeout=0)
        os.environ["THREADCTX_SIMULATED_USER"] = str(holder)
        assert claim_gpu(min_free_memory=6 * GIB, timeout=0).device == 0


@pytest.mark.pynvml
@pytest.mark.any_gpu
def test_a_refusal_for_lack_of_memory_leaves_the_process_clean(use):
    gpu = devices()[0]
    with pytest.raises(TimeoutError, match="GiB free of the"):
        claim_gpu(0, min_free_memory=gpu.total_memory + GIB, timeout=0.3)
    assert not threadctx.cuda_initialized()
    assert in_fork(lambda: (claim_gpu(0, min_free_memory="1GiB"), cuda.try_alloc())[1]) == 0
    claim_gpu(0, min_free_memory="1GiB", timeout=60)
    assert (cuda.uuid(), cuda.try_alloc()) == (gpu.uuid, 0)
