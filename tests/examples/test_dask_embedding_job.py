"""examples/dask_embedding_job.py, on a scheduler and two workers that are separate programs."""

import os
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from support import ROOT, wait_until
from support.embeddings import TEXTS, assert_close, expected, model_folder
from support.servers import free_port, listening_addresses, running

pytestmark = pytest.mark.torch
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def test_every_file_is_embedded_although_a_worker_is_killed(tmp_path):
    from distributed import Client

    parts = {tmp_path / f"part{number}.txt": TEXTS[number::48] for number in range(12)}
    # The job waits at this pipe, with the earlier files' vectors still on the workers.
    os.mkfifo(pipe := tmp_path / "part8.txt")
    for file in parts.keys() - {pipe}:
        file.write_text("\n".join(parts[file]) + "\n", "utf-8")
    port, env = free_port(), {"MODEL": model_folder(), "OMP_NUM_THREADS": "1"}
    address = f"tcp://127.0.0.1:{port}"
    with ExitStack() as stack:

        def start(*arguments, port=None):
            process = running(sys.executable, *arguments, folder=tmp_path, env=env, port=port)
            return stack.enter_context(process)

        scheduler = start("-m", "dask", "scheduler", "--port", port, *LOOPBACK, port=port)
        worker = ["-m", "dask", "worker", address, "--nthreads", 2, "--no-nanny", *LOOPBACK]
        workers = [start(*worker), start(*worker)]
        client = stack.enter_context(Client(address))
        client.wait_for_workers(2, timeout=120)
        job = start(ROOT / "examples" / "dask_embedding_job.py", address, "vectors", *parts)

        def all_hold_vectors():
            assert job.poll() is None
            counts = [len(keys) for keys in client.has_what().values()]
            return all(counts) and sum(counts) == 8

        wait_until(all_hold_vectors)
        assert listening_addresses(scheduler, *workers) == {"127.0.0.1"}
        workers[0].kill()
        pipe.write_text("\n".join(parts[pipe]), "utf-8")
        assert job.wait(120) == 0
        (stats,) = client.run(lambda: sys.modules["embedding_pool"].pool.stats()).values()

    for file, texts in parts.items():
        assert_close(np.load(tmp_path / "vectors" / f"{file.stem}.npy"), expected(texts))
    # One pool in the surviving worker did all the work, that of the dead one included.
    assert stats["calls"] == sum(map(len, parts.values())) > stats["batches"]
