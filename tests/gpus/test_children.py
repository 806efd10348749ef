import os
import sys

import pytest
from support import ROOT, cuda, in_fork, program, python, write

import threadctx
from threadctx import ForkError, child_env, cuda_initialized, devices, gpu_context
from threadctx._gpus import children

GUARD = "THEANO_GPU_IS_ALREADY_ACTIVE"
WHERE = """
    import threadctx
    from support import cuda
    with threadctx.gpu_context("cuda0"):
        print(len(threadctx.devices()), cuda.uuid())
"""


@pytest.mark.any_gpu
def test_a_clean_parent_can_fork():
    allocate = gpu_context(devices()[0].uuid)(cuda.try_alloc)
    child_env("cuda0")
    threadctx.report()
    assert not cuda_initialized()
    assert in_fork(lambda: (cuda_initialized(), allocate(), cuda_initialized())) == (False, 0, True)
    assert not cuda_initialized()


@pytest.mark.any_gpu
@pytest.mark.parametrize("initialize", [cuda.init, gpu_context(0)(int)], ids=["ctypes", "ours"])
def test_a_late_fork_fails_at_once(initialize):
    initialize()
    assert cuda_initialized()
    assert in_fork(cuda_initialized) is in_fork(lambda: in_fork(cuda_initialized)) is True
    for call in (
        gpu_context(0).__enter__,
        gpu_context(devices()[0])(print),
        threadctx.capture,
        threadctx.make_initializer(0),
        lambda: threadctx.GpuThreadPoolExecutor(devices=0).submit(print).result(),
    ):
        error = in_fork(call)
        assert isinstance(error, ForkError)
        assert "spawn" in str(error)
    assert in_fork(devices) == devices()
    assert in_fork(gpu_context("cpu")(int)) == 0


@pytest.mark.any_gpu
@pytest.mark.parametrize("late", [True, False])
def test_first_imported_after_the_fork(late):
    source = f"""
        from support import cuda, in_fork
        cuda.init() if {late} else cuda.library()
        def child():
            import threadctx
            initialized = threadctx.cuda_initialized()
            try:
                return initialized, threadctx.gpu_context(0)(cuda.try_alloc)()
            except threadctx.ForkError:
                return initialized, "ForkError"
        print(*in_fork(child))
    """
    assert program(source).stdout == ("True ForkError\n" if late else "False 0\n")


@pytest.mark.any_gpu
def test_a_child_on_the_parents_own_gpu():
    with gpu_context(0):
        assert program(WHERE, env=child_env("cuda0")).stdout == f"1 {cuda.uuid()}\n"


@pytest.mark.simulated_gpus(4)
def test_child_env_selects_within_what_the_parent_sees():
    machine = devices()
    os.environ.update({"CUDA_VISIBLE_DEVICES": "3,1", GUARD: "Yes"})
    before = dict(os.environ)
    env = child_env(" GPU1 ")
    assert program(WHERE, env=env).stdout == f"1 {machine[1].uuid}\n"
    assert (GUARD in env, os.environ) == (False, before)
    for hidden in (2, machine[0].uuid):
        with pytest.raises(threadctx.DeviceError):
            child_env(hidden)
    base = {"OTHER": "a b; $x"}
    assert child_env("cpu", base) == {
        **base,
        "CUDA_VISIBLE_DEVICES": "",
        "THEANO_FLAGS": "device=cpu",
    }


@pytest.mark.simulated_gpus(4)
def test_child_env_takes_several_gpus_and_numbers():
    machine = [gpu.uuid for gpu in devices()]
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1,2"
    for targets in ([2, "cuda0", 2], "2, 0"):
        assert child_env(targets)["CUDA_VISIBLE_DEVICES"] == f"{machine[2]},{machine[3]}"
    cuda.init()
    env = child_env([2, 0], numbers=True)
    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("2,3", "PCI_BUS_ID")
    assert program(WHERE, env=env).stdout == f"2 {machine[2]}\n"
    assert child_env("all", numbers=True)["CUDA_VISIBLE_DEVICES"] == "3,1,2"
    assert child_env("cpu", numbers=True)["CUDA_VISIBLE_DEVICES"] == ""
    flags = child_env([2, 0], {"THEANO_FLAGS": "contexts=a->cuda0;b->cuda1;c->cuda2"})
    assert flags["THEANO_FLAGS"] == "contexts=a->cuda1;b->cuda0;c->cuda0"
    for targets in (["cpu", 0], []):
        with pytest.raises(threadctx.DeviceError):
            child_env(targets)


@pytest.mark.real_gpu
def test_numbers_are_those_of_nvml():
    import pynvml

    env = child_env(0, numbers=True)
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(int(env["CUDA_VISIBLE_DEVICES"]))
    assert program(WHERE, env=env).stdout == f"1 {pynvml.nvmlDeviceGetUUID(handle)}\n"


def test_the_names_of_mig_instances(monkeypatch):
    digits = "0a1b2c3d-0000-4111-8222-333344445555"
    for reported, name in {
        f"MIG-{digits}": f"MIG-{digits}",
        f"GPU-{digits}": f"MIG-GPU-{digits}/1/2",  # before driver 470
    }.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", name)
        instance = [threadctx.Device(0, "MIG 1g.10gb", reported, "0000:1A:00.0", 10 << 30)]
        assert dict(children.edits_for(instance, {}))["CUDA_VISIBLE_DEVICES"] == name
        with pytest.raises(threadctx.DeviceError, match="has no number"):
            children.edits_for(instance, {}, numbers=True)


@pytest.mark.simulated_gpus(2)
def test_child_env_rewrites_only_theanos_devices(tmp_path):
    for flags, rc, expected in [
        ("", "", "device=cuda0"),
        (" device = cuda1 ,floatX=float32,", "", "floatX=float32,device=cuda0"),
        ("gcc.cxxflags='-Da,device=b',device=cpu", "", "gcc.cxxflags='-Da,device=b',device=cuda0"),
        ("floatX=float32,device=cuda1,#mode=X,a=b", "", "floatX=float32,device=cuda0"),
        ("a=\\,b,c='it'\\''s #1'", "", "a=',b',c='it'\"'\"'s #1',device=cuda0"),
        ("contexts = a->cuda1", "", "device=cuda0"),
        ("floatX=float32", "device = cuda1", "floatX=float32,device=cuda0"),
        ("", "init_gpu_device = cuda1", "device=cpu,init_gpu_device=cuda0"),
        ("device=cuda1,init_gpu_device=cuda1", "", "device=cuda0,init_gpu_device=cuda0"),
        ("contexts=a->cuda1;b->cuda0", "", "contexts=a->cuda0;b->cuda0"),
        ("device=cuda1", "contexts = a->cuda1", "device=cuda0,contexts=a->cuda0"),
    ]:
        write(tmp_path / ".theanorc", f"[global]\n{rc}\n")
        base = {"THEANO_FLAGS": flags, "HOME": str(tmp_path)}
        assert child_env(1, base)["THEANO_FLAGS"] == expected


@pytest.mark.theano
@pytest.mark.simulated_gpus(1)
def test_theano_reads_the_childs_other_flags_as_it_read_the_parents():
    from hypothesis import assume, given, settings, strategies
    from theano.configparser import parse_config_string

    pieces = [*"=,'\"\\# \nab", "device", "device=cuda1", "mode="]

    @settings(derandomize=True, deadline=None, database=None, max_examples=500)
    @given(strategies.lists(strategies.sampled_from(pieces)).map("".join))
    def check(flags):
        try:
            parents = parse_config_string(flags, issue_warnings=False)
        except ValueError:
            assume(False)
        childs = parse_config_string(child_env(0, {"THEANO_FLAGS": flags})["THEANO_FLAGS"], False)
        assert childs.pop("device") == "cuda0"
        assert childs == {k: v for k, v in parents.items() if k.strip() not in ("", "device")}

    check()


@pytest.mark.theano
@pytest.mark.any_gpu
def test_a_parent_that_uses_theano_starts_children(tmp_path):
    os.environ["THEANORC"] = str(write(tmp_path / "rc", "[global]\ndevice = cuda0\n"))
    import theano

    assert theano.gpuarray.pygpu_activated
    assert isinstance(in_fork(gpu_context("cuda0").__enter__), ForkError)
    probe = "import numpy, theano; print(type(theano.shared(numpy.zeros(3))).__name__)"
    assert program(probe).stdout == "TensorSharedVariable\n"
    assert program(probe, env=child_env("cuda0")).stdout == "GpuArraySharedVariable\n"


@pytest.mark.theano
@pytest.mark.real_gpu
def test_the_training_example():
    output = python(ROOT / "examples" / "train_and_validate.py").stdout
    assert output == "Validated with a GpuArraySharedVariable: the largest error is 0.00\n"


@pytest.mark.fresh_process
def test_no_lock_is_inherited_held():
    from concurrent.futures import ThreadPoolExecutor

    from threadctx.integrations.theano import compile_lock

    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(compile_lock.acquire).result()
        assert not compile_lock.acquire(blocking=False)
        assert in_fork(lambda: compile_lock.acquire(blocking=False)) is True
        other_thread.submit(compile_lock.release).result()
    with compile_lock, compile_lock:
        assert in_fork(compile_lock.release) is None
    assert "theano" not in sys.modules
