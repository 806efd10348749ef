"""A Ray driver that prints which GPUs "all" means in actors with 0, 1 and 2 of them."""

import json
import os

import ray


def list_early():
    """Ray calls this in each new worker, before it assigns any GPU."""
    if "LIST_EARLY" in os.environ:
        import threadctx

        os.environ["LISTED"] = str(len(threadctx.devices()))


def pool_uuids(devices):
    """The GPU of each replica, as the driver names it."""
    from support import cuda
    from threadctx import DeviceError, ReplicaPool

    found = []

    def load():
        found.append(cuda.uuid())
        return cuda.uuid

    try:
        with ReplicaPool(load, devices=devices) as pool:
            assert pool() in found
    except DeviceError as error:
        return str(error)
    return found


@ray.remote(num_cpus=0)
class Actor:
    def look(self):
        return {
            "listed": os.environ.get("LISTED"),
            "assigned": [int(number) for number in ray.get_gpu_ids()],
            "all": pool_uuids("all"),
            "named": pool_uuids("cuda0"),
        }


if __name__ == "__main__":
    ray.init(runtime_env={"worker_process_setup_hook": "support.ray_actors.list_early"})
    actors, answers = [], []
    for gpus in (2, 1, 0):  # the largest first, so that all fit at once
        pair = [
            Actor.options(num_gpus=gpus, runtime_env={"env_vars": settings}).remote()
            for settings in ({}, {"LIST_EARLY": "1"})
        ]
        actors += pair
        answers += ray.get([actor.look.remote() for actor in pair])
    print("RESULT", json.dumps({"actors": answers, "driver": pool_uuids("all")}))
