"""Real paragraphs, and MiniLM with its real tokenizer.

$MINILM may name a folder with no weights, for a host with no network. They are then random.
"""

from __future__ import annotations

import functools
import os
import pydoc_data.topics
import random
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from threadctx.integrations.torch import ModelPool

LONGEST = 256


def paragraphs() -> list[str]:
    """Those of Python's manual. The median has 38 tokens."""
    parts = (part for page in pydoc_data.topics.topics.values() for part in page.split("\n\n"))
    found = sorted({" ".join(part.split()) for part in parts if len(part) > 30})
    return random.Random(0).sample(found, len(found))


@functools.cache
def minilm() -> str:
    name = os.environ.get("MINILM", "sentence-transformers/all-MiniLM-L6-v2")
    if not Path(name).is_dir() or any(Path(name).glob("*.safetensors")):
        return name
    folder = shutil.copytree(name, tempfile.mkdtemp(), dirs_exist_ok=True)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    return folder


def quick_tokenizer() -> Any:
    """The Rust tokenizer that Transformers wraps. It gives ids alone, and 0 is the padding."""
    inner = transformers.AutoTokenizer.from_pretrained(minilm()).backend_tokenizer
    inner.no_padding()
    inner.enable_truncation(LONGEST)
    return lambda texts: [each.ids for each in inner.encode_batch_fast(texts)]


def tokenizer() -> Any:
    plain = transformers.AutoTokenizer.from_pretrained(minilm())
    return functools.partial(plain, truncation=True, max_length=LONGEST)


class Embedder(torch.nn.Module):
    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(minilm()).to("cuda", dtype).eval()

    def forward(self, input_ids: Any, attention_mask: Any = None, **more: Any) -> Any:
        mask = (input_ids != 0).long() if attention_mask is None else attention_mask
        states = self.encoder(input_ids, attention_mask=mask, **more).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1).float())


def text_pool(model: Any, make_tokenizer: Any = quick_tokenizer, **options: Any) -> ModelPool:
    options = {"replay": True, "max_batch_size": 64, "pad": 0} | options
    return ModelPool(model, preprocess=make_tokenizer(), **options)


def sentence_transformer(dtype: Any) -> Any:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(minilm(), device="cuda").to(dtype).eval()
    model.max_seq_length = LONGEST
    return model
