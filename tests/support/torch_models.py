"""Small PyTorch modules, and checks of a pool that serves them."""

import pytest

from support import wait_until
from support.served import held

CPU = pytest.param("cpu", marks=pytest.mark.torch)
devices = pytest.mark.parametrize("device", [CPU, pytest.param("cuda", marks=pytest.mark.real_gpu)])


def net(forward=None, device="cpu", **attributes):
    import torch

    class Net(torch.nn.Module):
        factor = 1.0

        def forward(self, *args, **kwargs):
            return (forward or (lambda m, x: m.layer(x)))(self, *args, **kwargs)

    module = Net()
    module.layer = torch.nn.Linear(4, 4)
    for name, value in attributes.items():
        setattr(module, name, value)
    return module.to(device).eval()


def rows(count=1, width=4):
    import torch

    return torch.rand(count, width)


def settle(pool):
    """Waits until the pool has prepared all that it has been asked for."""
    wait_until(lambda: not any(each.recordings.has_work() for each in pool._torch._placed))


def check(pool, module, x, times=1, **options):
    import torch

    device = next(module.parameters()).device
    for _ in range(times):
        answer = pool(x, **options)
        settle(pool)
        with torch.no_grad():
            torch.testing.assert_close(answer, module(x.to(device), **options).to(x.device))


def reasons(pool):
    stats = pool.stats()
    return " ".join([*stats["not_replayed_because"], *stats["not_batched_because"]])


def joined(pool, calls):
    """The results of calls that all had to wait, and how many of them ran alone.

    Each call is a dict of keywords, or one argument.
    """
    before = sum(pool.stats()["not_batched_because"].values())
    with held(pool):
        futures = [pool.submit(**x) if isinstance(x, dict) else pool.submit(x) for x in calls]
    results = [future.result(300) for future in futures]
    settle(pool)
    return results, sum(pool.stats()["not_batched_because"].values()) - before
