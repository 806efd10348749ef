"""Embeds each line of many text files on a Dask cluster, with a pool in every worker.

dask scheduler
PYTHONPATH=examples dask worker tcp://SCHEDULER:8786 --nthreads 2    # once on each machine
python examples/dask_embedding_job.py tcp://SCHEDULER:8786 vectors/ texts/*.txt

It writes vectors/NAME.npy for each NAME.txt. Only this process reads and writes files. If a worker
dies, Dask gives its files to another. With two threads, a worker's GPUs have work between files.
"""

import sys
from pathlib import Path

import numpy as np
from distributed import Client, Future, as_completed


def embed(texts: list[str]) -> np.ndarray:
    from embedding_pool import pool  # here, so that only the workers load the model

    return np.array([vector.numpy() for vector in pool.many(texts)])


def main(scheduler: str, folder: Path, files: list[Path]) -> None:
    if len({file.stem for file in files}) < len(files):
        sys.exit("Two files have the same name, so one's vectors would replace the other's.")
    folder.mkdir(parents=True, exist_ok=True)
    with Client(scheduler) as client:
        running, names = as_completed(), dict[Future, str]()

        def save_next() -> None:
            future = next(running)
            np.save(path := folder / names.pop(future), future.result())
            print(path, flush=True)

        for file in files:
            with file.open(encoding="utf-8") as lines:
                texts = [line.rstrip("\n") for line in lines]
            running.add(future := client.submit(embed, texts, pure=False))
            names[future] = f"{file.stem}.npy"
            if len(names) > 2 * sum(client.nthreads().values()):  # the texts may not fit in memory
                save_next()
        while names:
            save_next()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), [Path(name) for name in sys.argv[3:]])
