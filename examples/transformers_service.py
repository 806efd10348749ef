"""Embeddings and reranking from Transformers models, behind FastAPI, on every GPU or else the CPU.

uvicorn transformers_service:app
curl localhost:8000/embed --json '["A sentence", "Another"]'
curl localhost:8000/rerank --json '{"query": "A question", "texts": ["An answer", "Another"]}'
curl localhost:8000/metrics

$MODEL and $RERANKER name other models, or folders that hold them. $DTYPE may be float16.
"""

import os
from functools import partial
from typing import Annotated, Any

import prometheus_client
import torch
from fastapi import Body, FastAPI, Request, Response
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from threadctx import PoolFullError, failing_gpus
from threadctx.integrations.asgi import GpuMiddleware
from threadctx.integrations.prometheus import PoolCollector
from threadctx.integrations.torch import ModelPool

MODEL = os.environ.get("MODEL", "sentence-transformers/all-MiniLM-L6-v2")
RERANKER = os.environ.get("RERANKER", "cross-encoder/ms-marco-MiniLM-L6-v2")
DTYPE, LONGEST = getattr(torch, os.environ.get("DTYPE", "float32")), 256

Texts = Annotated[list[str], Body(min_length=1, max_length=256)]


class Embedder(torch.nn.Module):
    """It pools on the GPU, so that only one vector comes back for each text."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(MODEL)

    def forward(self, **tokens: torch.Tensor) -> torch.Tensor:
        states, mask = self.encoder(**tokens).last_hidden_state, tokens["attention_mask"]
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1).float())


def serve(model: torch.nn.Module, name: str, example: object) -> ModelPool[Any]:
    tokenize = partial(AutoTokenizer.from_pretrained(name), truncation=True, max_length=LONGEST)
    pool = ModelPool(
        model.to(DTYPE).eval(),
        devices="all",
        replay=True,
        max_batch_size=64,
        preprocess=tokenize,
        pad=0,
        queue_timeout=10 if torch.cuda.is_available() else 60,
    )
    if torch.cuda.is_available():
        pool.warm_up(example)  # and every shorter length
    return pool


embedder = serve(Embedder(), MODEL, "long " * LONGEST)
scorer = AutoModelForSequenceClassification.from_pretrained(RERANKER)
reranker = serve(scorer, RERANKER, ("A question", "long " * LONGEST))
prometheus_client.REGISTRY.register(PoolCollector(embed=embedder, rerank=reranker))

app = FastAPI()
if torch.cuda.is_available():
    app.add_middleware(GpuMiddleware)  # it has the worker replaced after a sticky CUDA error


@app.exception_handler(PoolFullError)
def overloaded(request: Request, error: PoolFullError) -> Response:
    return Response(str(error), 503)


@app.post("/embed")
async def embed(texts: Texts) -> list[list[float]]:
    return [vector.tolist() for vector in await embedder.amany(texts)]


@app.post("/rerank")
async def rerank(query: Annotated[str, Body()], texts: Texts) -> list[float]:
    return [each.logits.item() for each in await reranker.amany((query, text) for text in texts)]


@app.get("/health")
def health() -> dict[int, str]:
    return failing_gpus()


@app.get("/metrics")
def metrics() -> Response:
    text = prometheus_client.generate_latest()
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
