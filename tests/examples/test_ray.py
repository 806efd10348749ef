"""Pools on a Ray cluster of two nodes, each with three simulated GPUs."""

import json
import os
import secrets
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from support import ROOT, program, python, wait_until, write
from support.embeddings import TEXTS, assert_close, expected, model_folder
from support.servers import free_port, listening_addresses, running

from threadctx.testing import simulated_env

pytestmark = pytest.mark.torch
GPUS = 3
CLUSTER = f"""
import pathlib, signal
from ray.cluster_utils import Cluster

cluster, node = Cluster(), dict(num_gpus={GPUS}, dashboard_agent_listen_port=0)
cluster.add_node(include_dashboard=False, no_monitor=True, **node)
cluster.add_node(**node)
pathlib.Path("draft").write_text(cluster.address)
pathlib.Path("draft").rename("address")
signal.pause()
"""


def loopback_settings(home):
    # Without this file, Ray asks the clouds' metadata servers where it is, even with no statistics.
    write(home / "ray_bootstrap_config.yaml", "{}")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or Ray would report that its statistics are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # each process takes loopback as its address
        "RAY_preload_python_modules": "support.ray_on_loopback",
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    import psutil

    home = tmp_path_factory.mktemp("ray")
    env = simulated_env(GPUS) | loopback_settings(home) | {"MODEL": model_folder()}
    env["RAY_enable_metrics_collection"] = "0"  # which saves time
    env["RAY_AUTH_MODE"], env["RAY_AUTH_TOKEN"] = "token", secrets.token_hex(32)
    env.pop("CUDA_VISIBLE_DEVICES", None)
    # The paths of Ray's sockets would be too long under pytest's folder.
    with tempfile.TemporaryDirectory() as env["RAY_TMPDIR"]:
        with running(sys.executable, "-c", CLUSTER, folder=home, env=env) as nodes:
            wait_until(lambda: nodes.poll() or (home / "address").exists())
            assert nodes.poll() is None
            env["RAY_ADDRESS"] = (home / "address").read_text()
            yield SimpleNamespace(nodes=nodes, env=env)
            for child in psutil.Process(nodes.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()  # workers have process groups of their own


def test_all_means_the_gpus_that_ray_assigned(cluster):
    listing = "import threadctx; print(*(gpu.uuid for gpu in threadctx.devices()))"
    uuids = program(listing, env=cluster.env).stdout.split()
    output = python("-m", "support.ray_actors", env=cluster.env).stdout
    result = json.loads(output.partition("RESULT")[2].splitlines()[0])
    actors = result["actors"]
    assert result["driver"] == uuids
    assert [len(actor["assigned"]) for actor in actors] == [2, 2, 1, 1, 0, 0]
    assert [actor["listed"] for actor in actors] == [None, str(GPUS)] * 3
    for actor in actors[:4]:
        assert actor["all"] == [uuids[number] for number in actor["assigned"]]
    for actor in actors[4:]:
        assert "Ray gave this task or actor no GPU" in actor["all"]
        assert actor["named"] == uuids[:1]  # a GPU that is named is still the program's choice


def test_the_service_goes_on_when_a_replica_is_killed(cluster, tmp_path, scale):
    import httpx

    port, script = free_port(), ROOT / "examples" / "ray_serve_service.py"
    env = cluster.env | {"PORT": str(port), "REPLICAS": "2"}
    with ExitStack() as stack:
        service = stack.enter_context(running(sys.executable, script, folder=tmp_path, env=env))
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
        stack.enter_context(client)
        threads, replicas = stack.enter_context(ThreadPoolExecutor(8)), {}

        def stats():
            for response in threads.map(client.get, ["/stats"] * 8):
                if response.status_code == 200:
                    replicas[response.json()["process"]] = response.json()
            return replicas

        def embed(texts):
            response = client.post("/embed", json=texts)
            return response.json() if response.status_code == 200 else response.status_code

        wait_until(lambda: service.poll() or "is ready" in service.output())
        assert service.poll() is None
        wait_until(lambda: len(stats()) == 2)
        assert len({replica["node"] for replica in replicas.values()}) == 2
        assert listening_addresses(service, cluster.nodes) == {"127.0.0.1"}
        assert (embed([]), embed(["A text"] * 257)) == (422, 422)

        requests = [TEXTS[number::64] for number in range(48)]
        for texts, vectors in zip(requests, threads.map(embed, requests[:16])):
            assert_close(vectors, expected(texts))
        wait_until(lambda: sum(replica["calls"] for replica in stats().values()) == 16 * 4)
        assert all(replica["calls"] > replica["batches"] for replica in replicas.values())

        answers = [threads.submit(embed, texts) for texts in requests[16:]]
        answers[0].result()
        os.kill(max(replicas), signal.SIGKILL)
        answers = [answer.result() for answer in answers]
        assert answers.count(500) <= 8  # only those that were on their way
        for texts, vectors in zip(requests[16:], answers):
            assert_close(embed(texts) if vectors == 500 else vectors, expected(texts))

        if scale > 1:  # Serve takes 15 seconds to replace it
            wait_until(lambda: time.sleep(0.5) or len(stats()) == 3)
