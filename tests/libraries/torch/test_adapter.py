"""PyTorch's CPU build beside simulated GPUs. test_several_gpus.py has the tests with kernels."""

import re
import threading

import pytest
from support import ROOT, on_thread, python, write

import threadctx
from threadctx import GpuThreadPoolExecutor, capture, driver, gpu_context, load_once
from threadctx.testing import simulated_env

pytestmark = pytest.mark.torch


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_its_devices_are_targets_and_it_is_never_started():
    import torch

    with gpu_context(torch.device("cuda", 2)):
        assert gpu_context(torch.device("cuda")).device == capture().device == 2
        with GpuThreadPoolExecutor(2, devices=[1, 2], private_streams=True) as pool:
            assert pool.submit(lambda: torch.ones(2).sum().item()).result() == 2
    assert gpu_context(torch.device("cpu")).device is None
    assert threadctx.report()["libraries"]["torch"] == "not started"
    with pytest.raises(threadctx.DeviceError, match="not a GPU"):
        gpu_context(torch.device("meta"))


@pytest.mark.simulated_gpus(8)
def test_from_pretrained_on_every_gpu_at_once_gives_the_plain_models_answer(tmp_path):
    import torch
    import transformers

    kind, tokens = transformers.GPT2LMHeadModel, torch.arange(8)[None]
    config = transformers.GPT2Config(n_layer=4, n_embd=64, n_head=2, vocab_size=500)
    kind(config).save_pretrained(tmp_path)

    def load():
        return kind.from_pretrained(tmp_path, dtype=torch.bfloat16)

    def request(_):
        together.wait()
        return driver.get_device(), torch.equal(model()(tokens).logits, expected)

    expected, model, together = load()(tokens).logits, load_once(load), threading.Barrier(8)
    with GpuThreadPoolExecutor(8, devices="all") as pool:
        assert dict(pool.map(request, range(8))) == dict.fromkeys(range(8), True)
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.simulated_gpus(1)
def test_a_watch_gives_way_to_its_profiler():
    import torch

    with threadctx.watch(), pytest.warns(RuntimeWarning, match="gave way to torch's profiler"):
        with torch.profiler.profile() as profile:
            torch.ones(2).sum()
    assert "aten::sum" in {event.name for event in profile.events()}


def test_the_readmes_example_runs_with_no_gpu(tmp_path):
    source = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "[384]" in python(write(tmp_path / "app.py", source), env=simulated_env(0)).stdout


@pytest.mark.simulated_gpus(3)
def test_keras_3_is_told_the_scopes_gpu(monkeypatch):
    """The CPU build makes no tensor there, so this reads the device that Keras would use."""
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "cuda:0")
    import keras
    from keras.src.backend.common.global_state import get_global_attribute

    def chosen():
        return get_global_attribute("torch_device")

    with threadctx.inherit(), gpu_context(1):
        assert (gpu_context(2)(chosen)(), chosen(), on_thread(chosen)) == (
            "cuda:2",
            *["cuda:1"] * 2,
        )
        with keras.device("cpu"):
            assert on_thread(lambda: keras.ops.ones(2).device.type) == "cpu"
    assert chosen() is None
