"""Runs each line of the table of libraries that take a device as an argument."""

import re

import pytest
from support import ROOT, program
from support.split_gpu import import_torch

import threadctx
from threadctx import gpu_context
from threadctx.testing import simulated_env

TABLE = dict(
    re.findall(r"^\| (.+?) \| `(.*gpu.*)` \|", (ROOT / "docs/libraries.md").read_text(), re.M)
)


def run(row, **names):
    with gpu_context(2) as gpu:
        return eval(TABLE[row], {"gpu": gpu, **names})


@pytest.mark.real_gpus
def test_the_libraries_on_pytorch(tmp_path):
    torch = import_torch()
    import lightning
    import safetensors.torch
    import sentence_transformers
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=len(words), **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path)
    names = {"path": str(tmp_path), "task": "feature-extraction"}
    weights = {"path": tmp_path / "model.safetensors", "load_file": safetensors.torch.load_file}
    torch.save(torch.ones(1, device="cuda:0"), tmp_path / "one.pt")
    found = [
        run("`torch.load`", torch=torch, path=tmp_path / "one.pt").device,
        run("Transformers' `pipeline`", pipeline=transformers.pipeline, **names).model.device,
        run("Transformers' `device_map`", AutoModel=transformers.AutoModel, **names).device,
        run("Sentence Transformers", **vars(sentence_transformers), **names).device,
        *{tensor.device for tensor in run("safetensors", **weights).values()},
        run("Lightning", Trainer=lightning.Trainer).strategy.root_device,
    ]
    assert found == [torch.device("cuda", 2)] * 6


@pytest.mark.frameworks
@pytest.mark.simulated_gpus(3)
@pytest.mark.filterwarnings("ignore:Specified provider", "ignore:.*GPU")
def test_the_cpu_builds_take_the_number(monkeypatch):
    import onnxruntime
    import xgboost
    from onnxruntime.capi import onnxruntime_inference_collection as sessions
    from onnxruntime.datasets import get_example

    checked, check = [], sessions.check_and_normalize_provider_args
    monkeypatch.setattr(
        sessions,
        "check_and_normalize_provider_args",
        lambda *args: checked.append(check(*args)) or checked[-1],
    )
    run(
        "ONNX Runtime",
        InferenceSession=onnxruntime.InferenceSession,
        path=get_example("mul_1.onnx"),
    )
    assert checked[0] == (["CUDAExecutionProvider"], [{"device_id": "2"}])
    with pytest.warns(UserWarning, match="changed from GPU to CPU|not compiled with CUDA"):
        run("XGBoost", xgboost=xgboost, data=xgboost.DMatrix([[1.0]], [1]))


@pytest.mark.frameworks
def test_gradios_queue_calls_a_decorated_handler_on_its_gpu():
    source = "from libraries.test_device_arguments import ask_gradio; print(ask_gradio())"
    env = simulated_env(3) | {"GRADIO_ANALYTICS_ENABLED": "False"}
    assert program(source, env=env).stdout.endswith("on 2\n")


def ask_gradio():
    """In a process of its own, since Gradio leaves event loops open."""
    import gradio
    from gradio_client import Client

    def handler(text):
        return f"{text} {threadctx.driver.get_device()}"

    app = run("Gradio", Interface=gradio.Interface, handler=handler, inputs="text", outputs="text")
    _, url, _ = app.launch(server_name="127.0.0.1", prevent_thread_lock=True, ssr_mode=False)
    try:
        return Client(url, analytics_enabled=False).predict("on")
    finally:
        app.close()
