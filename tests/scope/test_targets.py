import copy
import os
import pickle

import numpy as np
import pytest
from support import cuda, program

import threadctx
from threadctx import DeviceError, devices, driver, gpu_context
from threadctx.testing import simulated_env


def entered(target):
    with gpu_context(target):
        return driver.get_device()


def spellings(device):
    n = device.index
    domain, rest = device.pci_bus_id.split(":", 1)
    return [
        *(n, np.int64(n), np.uint8(n), np.array(n), f"{n}", f" {n} ", np.str_(f"cuda{n}")),
        *(f"cuda{n}", f"cuda:{n}", f"gpu{n}", f" CUDA:{n}\n", f"GPU {n}", f"gpu:{n}"),
        *(device, gpu_context(n), device.uuid, device.uuid.lower(), f" {device.uuid[:12].upper()}"),
        *(device.pci_bus_id, device.pci_bus_id.lower(), f"0000{domain}:{rest}"),
        *([rest] if int(domain, 16) == 0 else []),
    ]


@pytest.mark.any_gpu
def test_every_spelling_of_the_first_gpu():
    for target in [*spellings(devices()[0]), "cuda", " Gpu "]:
        assert entered(target) == 0, target


@pytest.mark.simulated_gpus(4)
@pytest.mark.only_gpus(1)
def test_numbers_count_the_visible_devices():
    third = devices()[2].uuid
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,2"
    assert devices()[1].uuid == third
    for target in spellings(devices()[1]):
        assert entered(target) == 1, target


@pytest.mark.any_gpu
@pytest.mark.no_cuda_init
def test_making_a_binding_initialises_nothing():
    for target in spellings(devices()[0]):
        assert gpu_context(target).device == 0
        gpu_context(target)(print)
    threadctx.make_initializer("all")


@pytest.mark.parametrize(
    "target", [True, False, np.True_, -1, "-1", None, 0.0, b"cuda0", [0], 10**30, "", "cuda:-1"]
)
def test_refused_at_once(target):
    with pytest.raises(DeviceError):
        gpu_context(target)


@pytest.mark.simulated_gpus(2)
def test_unknown_devices_list_the_visible_ones():
    driver.set_device(1)
    for target in (2, "cuda7", "cdua0", "cuda:x", "GPU-ffff", "GPU-51", "MIG-51", "0000:FF:00.0"):
        with pytest.raises(DeviceError) as caught:
            entered(target)
        assert isinstance(caught.value, ValueError)
        assert all(device.uuid in str(caught.value) for device in devices())
        assert cuda.stack() == [cuda.primary(1)]
    assert not cuda.has_primary(0)


@pytest.mark.any_gpu
def test_no_device():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert devices() == []
    with pytest.raises(DeviceError, match=r"No GPU is visible \(CUDA_VISIBLE_DEVICES=''"):
        entered(0)
    with pytest.raises(DeviceError, match="No GPU is visible"):
        threadctx.make_initializer("all")


def test_no_driver(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")  # hides any real one
    source = """
        import threadctx
        for call in (threadctx.gpu_context(0).__enter__, threadctx.devices):
            try:
                call()
            except threadctx.NoDriverError as error:
                print("simulate" in str(error))
        with threadctx.gpu_context("cpu"):
            print(threadctx.driver.get_device(), threadctx.cuda_initialized())
    """
    done = program(source, env={**os.environ, "LD_LIBRARY_PATH": str(tmp_path)})
    assert done.stdout.split() == ["True", "True", "None", "False"]


@pytest.mark.any_gpu
def test_devices_is_the_same_before_and_after_initialising():
    before = devices()
    with gpu_context(0):
        assert devices() == before
        assert before[0].uuid == cuda.uuid()
    assert before[0].name
    assert before[0].total_memory > 1 << 30


def test_devices_explains_an_interpreter_that_is_broken(tmp_path):
    (broken := tmp_path / "python").symlink_to("/bin/false")
    source = f"import sys, threadctx; sys.executable = '{broken}'; threadctx.devices()"
    assert "Check that sys.executable" in program(source, env=simulated_env(), status=1).stderr


@pytest.mark.simulated_gpus(2)
def test_only_named_bindings_can_be_pickled():
    for target in (1, devices()[1]):
        assert entered(pickle.loads(pickle.dumps(gpu_context(target)))) == 1
    cuda.push(cuda.private())
    captured = threadctx.capture()
    assert copy.deepcopy(captured) is captured
    with pytest.raises(TypeError, match="belongs to one process"):
        pickle.dumps(captured)


@pytest.mark.simulated_gpus(1)
@pytest.mark.no_cuda_init
def test_ambiguous_binary_and_long_targets():
    assert devices()[0].uuid.startswith("GPU-5")
    for target in ("gpu-5", " GPU-5"):
        with pytest.raises(DeviceError, match=r"GPU number 5, or .* UUID begins with 'GPU-5'"):
            gpu_context(target)
    for take in (gpu_context, threadctx.make_initializer):
        for target in (b"0,1", bytearray(b"\0"), memoryview(b"\0")):
            with pytest.raises(DeviceError, match="decode"):
                take(target)
        assert take("cuda0".center(256))
        with pytest.raises(DeviceError, match="at most 256 characters"):
            take("cuda0".center(257))
        with pytest.raises(DeviceError, match="at most") as caught:
            take("0," * 1_000_000)
        assert len(str(caught.value)) < 300
