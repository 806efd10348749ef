"""A FastAPI service with a model on each GPU, which batches its requests.

uvicorn fastapi_service:app
curl 'localhost:8000/predict?x=3'
curl -X POST 'localhost:8000/reload'

The model multiplies by the number in the file $WEIGHTS, or by 2.
"""

import os
from pathlib import Path

from fastapi import FastAPI, HTTPException

from threadctx import PoolFullError, ReplicaPool, driver
from threadctx.integrations.asgi import GpuMiddleware


class Model:
    """Load yours here. With PyTorch, `.to("cuda")` puts it on the replica's GPU."""

    def __init__(self) -> None:
        weights = os.environ.get("WEIGHTS")
        self.weight = float(Path(weights).read_text()) if weights else 2.0
        self.gpu = driver.get_device()

    def __call__(self, batch: list[float]) -> list[dict[str, object]]:
        where = {"model_on": self.gpu, "ran_on": driver.get_device()}
        return [{"y": self.weight * x, **where} for x in batch]


pool = ReplicaPool(Model, devices="all", max_batch_size=64, queue_timeout=2)
app = FastAPI()
app.add_middleware(GpuMiddleware)  # after a sticky CUDA error, the worker is replaced


@app.get("/predict")
async def predict(x: float) -> dict[str, object]:
    try:
        return await pool.acall(x)
    except PoolFullError as error:
        raise HTTPException(503, str(error)) from error


@app.post("/reload")
def reload() -> str:
    try:
        pool.reload()
    except (OSError, ValueError) as error:
        raise HTTPException(409, f"The old model is still being served: {error}") from error
    return "reloaded"
