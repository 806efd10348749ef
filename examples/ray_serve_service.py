"""Embeddings from Ray Serve, with a pool in every replica.

ray get-auth-token --generate           # each machine needs this token
PYTHONPATH=examples ray start --head    # and with --address HEAD:6379 on each other machine
python examples/ray_serve_service.py
curl localhost:8000/embed --json '["A sentence", "Another"]'

There is a replica for each GPU, or with no GPU for each machine, unless $REPLICAS gives a number.
Serve replaces a replica that dies. The requests that it had get status 500, and can be sent again.
"""

import os
from typing import Annotated, Any

import ray
from fastapi import Body, FastAPI
from ray import serve

app = FastAPI()


# Serve's default of 5 requests at a time would leave the pool little to join.
@serve.deployment(max_ongoing_requests=128)
@serve.ingress(app)
class Embeddings:
    def __init__(self) -> None:
        from embedding_pool import pool  # here "all" means the GPUs that Ray gave this replica

        self.pool = pool

    @app.post("/embed")
    async def embed(
        self, texts: Annotated[list[str], Body(min_length=1, max_length=256)]
    ) -> list[list[float]]:
        return [vector.tolist() for vector in await self.pool.amany(texts)]

    @app.get("/stats")
    async def stats(self) -> dict[str, Any]:
        """Those of the replica that gets this request."""
        node = ray.get_runtime_context().get_node_id()
        return {"node": node, "process": os.getpid(), **self.pool.stats()}


if __name__ == "__main__":
    # Otherwise the head's own replicas would get every request until they were full.
    ray.init(runtime_env={"env_vars": {"RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING": "0"}})
    gpus = int(ray.cluster_resources().get("GPU", 0))
    machines = sum(node["Alive"] for node in ray.nodes())
    deployment = Embeddings.options(
        num_replicas=int(os.environ.get("REPLICAS", gpus or machines)),
        ray_actor_options={"num_gpus": min(gpus, 1)},
    )
    serve.start(proxy_location="HeadOnly", http_options={"port": int(os.environ.get("PORT", 8000))})
    serve.run(deployment.bind(), blocking=True)
