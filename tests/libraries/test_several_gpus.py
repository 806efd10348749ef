"""Real kernels on three GPUs, for the libraries that the simulator cannot run."""

import threading
from functools import partial

import numpy as np
import pytest
from support import cuda, on_thread
from support.split_gpu import import_torch

import threadctx
from threadctx import GpuThreadPoolExecutor, capture, gpu_context

pytestmark = pytest.mark.real_gpus


def torch_work(_=None):
    import torch

    ones = torch.ones(64, 64, device="cuda", requires_grad=True)
    (ones @ ones).sum().backward()
    assert ones.grad.sum().item() == 2 * 64**3
    (gpu,) = {ones.device.index, *(cuda.device_of(each.data_ptr()) for each in (ones, ones.grad))}
    return gpu


@pytest.mark.only_gpus(1, 2)
@pytest.mark.parametrize("private_streams", [False, True])
def test_torch_in_scopes_and_pools(private_streams):
    torch = import_torch()
    assert on_thread(gpu_context(2)(torch_work)) == 2
    with GpuThreadPoolExecutor(4, devices=[1, 2], private_streams=private_streams) as pool:
        assert set(pool.map(torch_work, range(200))) == {1, 2}
    with gpu_context(1):
        with torch.cuda.device(2):
            assert torch_work() == capture().device == 2
        assert torch_work() == capture().device == 1


def defer_gpu_0(torch):
    """PyTorch will not make a context just to restore its device, so it only notes the number."""
    torch.empty(1, device="cuda:1")
    assert (threadctx.driver.get_device(), torch.cuda.current_device()) == (1, 0)


@pytest.mark.parametrize("with_hook", [True, False])
def test_a_scope_overrides_torchs_deferred_device(with_hook, monkeypatch):
    torch = import_torch()
    if not with_hook:
        monkeypatch.setattr(
            "threadctx._libraries.torch.adapter.TorchAdapter.scope_for", lambda *_: None
        )
    defer_gpu_0(torch)
    with gpu_context(2):
        assert torch.cuda.current_device() == (2 if with_hook else 0)
    assert (torch.cuda.current_device(), cuda.has_primary(0)) == (0, False)


def test_capture_agrees_with_torchs_deferred_device():
    torch = import_torch()
    defer_gpu_0(torch)
    assert capture().device == 0
    with pytest.raises(threadctx.NoContextError):
        on_thread(capture)
    with GpuThreadPoolExecutor(1) as pool:
        assert pool.submit(torch_work).result() == 0


@pytest.mark.pycuda
@pytest.mark.only_gpus(1, 2)
def test_pycuda_kernels():
    import pycuda.gpuarray

    def work(number):
        array = pycuda.gpuarray.to_gpu(np.full(8, number, "float32")) * 2
        assert array.get().tolist() == [2 * number] * 8
        assert cuda.device_of(array.ptr) == threadctx.driver.get_device()
        return cuda.device_of(array.ptr)

    with GpuThreadPoolExecutor(4, devices=[1, 2]) as pool:
        assert set(pool.map(work, range(100))) == {1, 2}


@pytest.mark.theano
@pytest.mark.only_gpus(1, 2)
def test_pygpu_kernels_and_transfers():
    import pygpu

    contexts = {gpu: gpu_context(gpu)(pygpu.init)(f"cuda{gpu}") for gpu in (1, 2)}

    def work(number):
        here = threadctx.driver.get_device()
        array = pygpu.array(np.full(8, number, "float32"), context=contexts[here], cls=ndarray) * 2
        moved = array.transfer(contexts[3 - here])
        assert np.asarray(moved).tolist() == [2 * number] * 8
        return cuda.device_of(array.gpudata), cuda.device_of(moved.gpudata)

    ndarray = pygpu.ndgpuarray
    with GpuThreadPoolExecutor(4, devices=list(contexts.values())) as pool:
        assert set(pool.map(work, range(200))) == {(1, 2), (2, 1)}


def test_load_once_follows_torchs_own_choice_and_makes_no_context():
    torch = import_torch()
    placed = threadctx.load_once(lambda: torch.ones(2, device="cuda:1"))
    assert placed() is placed() and not cuda.has_primary(0)
    weights = threadctx.load_once(lambda: torch.ones(2, device="cuda"))
    with torch.cuda.device(1):
        assert weights().device.index == 1
    assert weights().device.index == 0


@pytest.mark.parametrize("private_streams", [False, True])
def test_from_pretrained_on_each_gpu_gives_the_plain_models_answers(private_streams, tmp_path):
    torch = import_torch()
    import transformers

    kind = transformers.GPT2LMHeadModel
    kind(transformers.GPT2Config(n_layer=4, n_embd=64, n_head=2)).save_pretrained(tmp_path)

    def load():
        return kind.from_pretrained(tmp_path, dtype=torch.bfloat16).to("cuda")

    @torch.inference_mode()
    def answer(model, start):
        logits = model(torch.arange(start, start + 8, device="cuda")[None]).logits
        return cuda.device_of(logits.data_ptr()), logits.tolist()

    def request(start):
        together.wait()
        return answer(model(), start)

    model, together = threadctx.load_once(load), threading.Barrier(6, timeout=120)
    with GpuThreadPoolExecutor(6, devices="all", private_streams=private_streams) as pool:
        gpus, found = zip(*pool.map(request, range(12)))
    plain = load()
    assert list(found) == [answer(plain, start)[1] for start in range(12)]
    assert (set(gpus), torch.get_default_dtype()) == ({0, 1, 2}, torch.float32)

    def pipeline(**options):
        return transformers.pipeline(
            "feature-extraction", kind(plain.config), tokenizer=tokenizer, **options
        )

    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    with gpu_context(1):
        with pytest.raises(threadctx.DeviceError, match="left its model on cuda0"):
            threadctx.load_once(pipeline)()
        for device, index in (("cuda", 1), ("cpu", None)):
            loaded = threadctx.load_once(partial(pipeline, device=device))()
            assert loaded.model.device.index == index


def test_unload_gives_the_memory_back():
    torch = import_torch()
    model = threadctx.load_once(lambda: torch.nn.Linear(4096, 4096, device="cuda"))
    model.preload([1, 2])
    assert min(map(torch.cuda.memory_reserved, (1, 2))) >= 64 << 20
    model.unload()
    assert (max(map(torch.cuda.memory_reserved, (1, 2))), cuda.has_primary(0)) == (0, False)


@pytest.mark.real_gpus
def test_a_users_own_graph_is_captured_on_the_scopes_gpu():
    torch = import_torch()

    def double_21():
        x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
        (x * 2).sum().item()
        with torch.cuda.graph(graph):
            y = x * 2
            made_on = torch.cuda.current_device()
        x.fill_(21)
        graph.replay()
        return made_on, y[0].item()

    for gpu in (1, 0, 2):
        assert gpu_context(gpu)(double_21)() == (gpu, 42)
        with GpuThreadPoolExecutor(1, devices=[gpu], private_streams=True) as pool:
            assert pool.submit(double_21).result() == (gpu, 42)
