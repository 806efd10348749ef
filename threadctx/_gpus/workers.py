"""How the process pool, Celery and gunicorn keep their worker processes evenly spread.

In each function, `held` has the GPU of each worker that there is already.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from threadctx._driver.devices import Device
from threadctx._gpus import health


def open_to_another(gpus: Sequence[Device], held: Sequence[object], size: int) -> list[Device]:
    """The GPUs that another of `size` workers may take.

    There are none if the places that are left belong to GPUs that are set aside. Those stay empty:
    a worker cannot move back, and a healthy GPU may have no room for two.
    """
    failing = {gpu for gpu in gpus if health.wait_for(gpu.index)}
    kept = sum(max(size * gpus.count(gpu) // len(gpus) - held.count(gpu), 0) for gpu in failing)
    return [] if kept and size - len(held) <= kept else [gpu for gpu in gpus if gpu not in failing]


def least_held(gpus: Sequence[Device], held: Sequence[object]) -> list[Device]:
    """Those with the fewest workers for their share. One that has failed loses a tie."""
    loads = {gpu: (held.count(gpu) / gpus.count(gpu), gpu.index in health.failures) for gpu in gpus}
    return [gpu for gpu in gpus if loads[gpu] == min(loads.values())]


def most_held(
    gpus: Sequence[Device], held: Sequence[object], among: Iterable[Device]
) -> set[Device]:
    """Those of `among` that can lose a worker and leave the split as even as it can be."""
    loads = {gpu: (held.count(gpu) - 1) / gpus.count(gpu) for gpu in among}
    return {gpu for gpu, load in loads.items() if load == max(loads.values())}
