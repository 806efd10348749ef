"""Runs the recipes of docs/serving.md on models with random weights, beside plain calls."""

import copy
import re
from functools import partial
from pathlib import Path

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(995))]
NAMES = ("reranker", "classifier", "detect", "generate", "stream", "adapt")


def recipes():
    page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    exec(re.search(r"## Recipes.*?```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    return names


def make(name, device, is_small):
    """A pool, a plain function that gives the same answers, and some requests."""
    import numpy as np
    import torch
    import transformers as hf

    torch.manual_seed(0)
    found, layers = recipes(), 1 if is_small else 6
    tokenizer = hf.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    texts = [" ".join(map(str, range(n, 2 * n + 3))) for n in range(17)]
    sizes = {
        "hidden_size": 24 if is_small else 384,
        "num_hidden_layers": layers,
        "vocab_size": 1000,
    }
    if name == "classifier":
        config = hf.ResNetConfig(depths=[1], hidden_sizes=[8]) if is_small else hf.ResNetConfig()
        model = hf.ResNetForImageClassification(config).to(device).eval()

        def processor(images):
            return {"pixel_values": [each.transpose(2, 0, 1) / np.float32(255) for each in images]}

        def plain(image):
            return model(
                torch.tensor(processor([image])["pixel_values"][0])[None].to(device)
            ).logits[0]

        images = np.random.default_rng(0).integers(0, 256, (5, 224, 224, 3), "uint8")
        return found[name](model, processor), plain, list(images)
    if name == "reranker":
        model = hf.BertForSequenceClassification(hf.BertConfig(**sizes)).to(device).eval()

        def plain(pair):
            return model(**tokenizer(*pair, return_tensors="pt").to(device)).logits[0]

        return found[name](model, tokenizer), plain, [("1 2", text) for text in texts]
    args, options = (tokenizer,), {"max_batch_size": 16}
    if name == "detect":
        args, requests = (), list(torch.rand(5, 3, 224, 224))
        model = _detector(is_small)
    elif name == "adapt":
        import peft

        lora = peft.LoraConfig(init_lora_weights=False)
        model = peft.get_peft_model(
            hf.BertForSequenceClassification(hf.BertConfig(**sizes)), lora, "a"
        )
        model.add_adapter("b", lora)
        requests = [("ab"[at % 2], text) for at, text in enumerate(texts)]
    else:
        ends = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
        model, requests = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **ends)), texts
        model.generation_config.max_new_tokens = 20
    call = partial(found[name], model.to(device).eval(), *args)
    if name == "stream":
        return (
            found["serve"](found[name], partial(copy.deepcopy, model), *args),
            lambda x: list(call(x)),
            requests,
        )
    return (
        found["serve"](found[name], partial(copy.deepcopy, model), *args, **options),
        lambda x: call([x])[0],
        requests,
    )


def answer(name, result):
    return list(result) if name == "stream" else getattr(result, "logits", result)


def _detector(is_small):
    import torch

    class Brightest(torch.nn.Linear):
        def forward(self, images):
            return [{"boxes": (image[0] > 0.9999).nonzero()} for image in images]

    if is_small:
        return Brightest(1, 1)
    from torchvision.models import detection

    return detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights_backbone=None)
