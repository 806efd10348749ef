"""PyTorch's replay on the CPU. A traced graph stands for a CUDA graph: both bake Python in."""

import contextvars
import threading
from types import SimpleNamespace

import pytest
from support.served import together

from threadctx import ThreadCtxError
from threadctx._serving.replay.cache import NotRecorded
from threadctx.integrations.torch import ModelPool

pytestmark = pytest.mark.torch


@pytest.fixture
def recorded(monkeypatch):
    """The sizes that have been recorded. Its `fault` makes recording raise or go wrong."""
    from torch.fx.experimental.proxy_tensor import make_fx

    from threadctx._libraries.torch import backend, eager, recording

    log = SimpleNamespace(sizes=[], fault=None, budget=100)

    class Recorder:
        size = 0

        def __init__(self, device):
            pass

        def record(self, placed, calls, size):
            if isinstance(log.fault, Exception):
                raise log.fault
            log.sizes.append(size)
            with eager.settings(None, placed.device):
                inputs = eager.join(calls, size, placed.device)
                graph = make_fx(lambda *x: eager.forward(placed.module, calls[0], list(x)))(*inputs)

            def run(calls, shift=log.fault or 0):
                with eager.settings(None, placed.device):
                    result = graph(*eager.join(calls, size, placed.device)) + shift
                    return eager.split(calls, size, result, placed.device)

            memory = [SimpleNamespace(size=10)]
            return SimpleNamespace(run=run, memory=memory, held=[], is_on_host=True)

    monkeypatch.setattr(recording, "skip_reason", lambda device_type: None)
    monkeypatch.setattr(backend, "GraphRecorder", Recorder)
    monkeypatch.setattr(backend, "budget_on", lambda *_: log.budget)
    return log


@pytest.fixture
def model():
    import torch

    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.scale

    module = Scaled(4, 4).eval()
    module.scale = 2.0
    return module


def ask(pool, model, rows=1, times=1):
    import torch

    for _ in range(times):
        torch.testing.assert_close(pool(x := torch.rand(rows, 4)), model(x))
    return pool.stats()["replayed"]


def test_the_third_call_is_recorded_and_a_change_drops_the_recording(recorded, model):
    with ModelPool(model, 1, replay=True) as pool:
        assert (ask(pool, model, times=10), recorded.sizes) == (7, [1])
        model.scale = 3.0
        assert (ask(pool, model, times=10), recorded.sizes) == (11, [1, 1])
        assert sum(pool.stats()["not_replayed_because"].values()) == 9


def test_batches_are_padded_to_the_sizes_that_warming_up_recorded(recorded, model):
    import torch

    with ModelPool(model, 1, replay=True, max_batch_size=16) as pool:
        pool.warm_up(torch.rand(1, 4))
        assert recorded.sizes == [1, 16, 12, 8, 4, 2]
        xs = list(torch.rand(9, 1, 4))
        for future, x in zip(together(pool, xs), xs):
            torch.testing.assert_close(future.result(), model(x))
        assert (pool.stats()["replayed"], len(recorded.sizes)) == (9, 6)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (1.0, "its recording gave another answer"),
        (NotRecorded("it returns a set"), "it returns a set"),
        (RuntimeError("not permitted while capturing"), "between the GPU and the host"),
    ],
)
def test_a_bad_recording_is_never_used_and_is_tried_again_later(recorded, model, fault, reason):
    with ModelPool(model, 1, replay=True) as pool:
        recorded.fault = fault
        assert ask(pool, model, times=20) == 0
        assert reason in str(pool.stats()["not_replayed_because"])
        recorded.fault = None
        assert ask(pool, model, times=260) > 0


def test_the_least_recently_used_recording_makes_room(recorded, model):
    recorded.budget = 25
    with ModelPool(model, 1, replay=True) as pool:
        for rows, times in ((1, 3), (2, 3), (1, 1), (3, 3)):
            before = ask(pool, model, rows, times)
        assert [ask(pool, model, rows) - before for rows in (1, 3, 2)] == [1, 2, 2]


def test_calls_inside_an_update_start_no_thread_and_a_wait_for_an_outsider_raises(model):
    import torch

    x, threads = torch.ones(1, 4), threading.active_count()
    with ModelPool(model) as pool:
        with pool.updating():
            assert all(pool.submit(x).done() for _ in range(50))
            assert threading.active_count() <= threads
            outsider = contextvars.Context().run(pool.submit, x)
            with pytest.raises(ThreadCtxError, match="wait for ever"):
                outsider.result()
        torch.testing.assert_close(outsider.result(), model(x))
