"""Text to vectors on every GPU that this process has, or else on the CPU.

The workers of dask_embedding_job.py and ray_serve_service.py import it, so each has one pool.
$MODEL names another model, or a folder that holds one.
"""

import os
from functools import partial

import torch
from transformers import AutoModel, AutoTokenizer

from threadctx.integrations.torch import ModelPool

MODEL = os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2")


class Embedder(torch.nn.Module):
    """It pools on the GPU, so that only one vector comes back for each text."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(MODEL)

    def forward(self, **tokens: torch.Tensor) -> torch.Tensor:
        states, mask = self.encoder(**tokens).last_hidden_state, tokens["attention_mask"]
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


tokenize = partial(AutoTokenizer.from_pretrained(MODEL), truncation=True, max_length=256)
pool = ModelPool(
    Embedder().eval(), devices="all", replay=True, max_batch_size=64, preprocess=tokenize, pad=0
)
