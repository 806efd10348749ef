"""PyTorch's replay on the CPU. A traced graph stands for a CUDA graph: both bake Python in."""

import contextvars
import functools
import os
import sys
import threading
import time
from types import ModuleType, SimpleNamespace

import pytest
from support import cuda
from support.torch_models import check, joined, net, reasons, rows, settle

from threadctx import ThreadCtxError, gpu_context
from threadctx._serving.replay.cache import NotRecorded
from threadctx.integrations.torch import ModelPool

pytestmark = pytest.mark.torch


@pytest.fixture
def recorded(monkeypatch):
    """The sizes that have been recorded. Its `fault` makes recording raise or go wrong."""
    from torch.fx.experimental.proxy_tensor import make_fx

    from threadctx._libraries.torch import eager, recorder
    from threadctx._libraries.torch.replaying import LaneLock
    from threadctx._libraries.torch.trees import Tree

    log = SimpleNamespace(sizes=[], fault=None, budget=1 << 20, gate=threading.Event(), fused=0)
    log.gate.set()

    class Recording(recorder.TorchRecording):
        last_used = 0

        def __init__(self, graph, call):
            self.graph, self.length, self.size, self.shift = (
                graph,
                call.length,
                call.rows,
                log.fault,
            )

        def run(self, calls):
            self.last_used = time.monotonic_ns()
            leaves = self.graph(*eager.join(calls, self.size, self.length, "cpu"))
            leaves = [each.detach() + (self.shift or 0) for each in leaves]
            return eager.hand_out(calls, leaves, self.size, must_copy=True)

    class Lane(LaneLock):
        def __init__(self, device):
            self.arena = lambda: None

        def record(self, function, call, proof):
            def forward(*inputs):
                return Tree(eager.forward_as_recorded(plain, call, list(inputs)), True).leaves

            log.gate.wait()
            if isinstance(log.fault, Exception):
                raise log.fault
            plain = getattr(function, "_orig_mod", function)
            log.sizes.append(call.rows)
            log.fused += plain is not function
            with eager.as_its_caller(call, call.home):
                new = Recording(make_fx(forward)(*call.tensors()), call)
            new.lane, new.spec, new.function, new.arena = self, proof.spec, function, None
            new.memory, new.held = [SimpleNamespace(size=1000)], []
            return new

    monkeypatch.setattr(recorder, "skip_reason", lambda device_type: None)
    monkeypatch.setattr(recorder, "Lane", Lane)
    monkeypatch.setattr(recorder, "make_room", lambda _, used, limit: limit or log.budget)
    yield log
    log.gate.set()


@pytest.fixture
def model():
    return net(lambda m, x: m.layer(x) * m.scale, scale=2.0)


def replays(pool, model, count=1, times=1):
    before = pool.stats()["replayed"]
    check(pool, model, rows(count), times)
    return pool.stats()["replayed"] - before


def test_a_frequent_call_is_recorded_and_a_change_drops_the_recording(recorded, model):
    with ModelPool(model, 1, replay=True) as pool:
        assert (replays(pool, model, times=12) >= 6, recorded.sizes) == (True, [1])
        model.scale = 3.0
        assert (0 < replays(pool, model, times=12) < 12, recorded.sizes) == (True, [1, 1])


def test_warming_up_records_the_largest_first_and_large_ones_seldom(recorded, model):
    import torch

    with ModelPool(model, 4, replay=True, max_batch_size=16) as pool:
        pool.warm_up(rows())
        assert recorded.sizes == [16, 12, 8, 4, 4, *[2] * 4, *[1] * 4]
        before = pool.stats()["replayed"]
        answers, alone = joined(pool, xs := list(torch.rand(9, 1, 4)))
        torch.testing.assert_close(answers, list(map(model, xs)))
        assert (pool.stats()["replayed"] - before, alone, len(recorded.sizes)) == (9, 0, 13)


def test_a_cold_pool_first_records_what_serves_any_call_alone(recorded, model):
    with ModelPool(model, 2, replay=True, max_batch_size=8) as pool:
        for _ in range(8):
            joined(pool, [rows() for _ in range(8)])
        assert (recorded.sizes[:2], 8 in recorded.sizes) == ([1, 1], True)


def test_callers_are_served_with_what_is_ready_while_a_size_is_recorded(recorded, model):
    import torch

    with ModelPool(model, 2, replay=True, max_batch_size=8) as pool:
        assert replays(pool, model, times=10)
        recorded.gate.clear()
        recordings = pool._torch._placed[0].recordings
        recordings._lane_for = lambda _: type(recordings.lanes[0])(None)  # not the one in use
        before = pool.stats()["replayed"]
        for _ in range(6):
            xs = list(torch.rand(8, 1, 4))
            torch.testing.assert_close(pool.many(xs), list(map(model, xs)))
        assert (pool.stats()["replayed"] - before, 8 in recorded.sizes) == (48, False)
        recorded.gate.set()
        settle(pool)
        assert 8 in recorded.sizes


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (1.0, "its recording gave another answer"),
        (NotRecorded("it returns a set"), "it returns a set"),
        (RuntimeError("not permitted while capturing"), "between the GPU and the host"),
    ],
)
def test_a_bad_recording_is_never_used_and_is_tried_again_later(recorded, model, fault, reason):
    with ModelPool(model, 1, replay=True, max_batch_size=4) as pool:
        recorded.fault = fault
        assert (replays(pool, model, times=20), reason in reasons(pool)) == (0, True)
        assert joined(pool, [rows() for _ in range(4)])[1] == 0
        recorded.fault = None
        assert replays(pool, model, times=260) > 0


def test_max_memory_bounds_the_recordings(recorded, model):
    with ModelPool(model, 1, replay=True, max_memory="2.5 kB") as pool:
        for count in (1, 2, 3):
            pool.warm_up(rows(count))
        assert pool._torch._placed[0].recordings.memory() == 2000
        assert sum(replays(pool, model, count) for count in (1, 2, 3)) == 2


def test_recordings_give_way_to_a_call_that_needs_their_memory(recorded):
    import torch

    class Full(torch.nn.Linear):
        def forward(self, x):
            if len(x) > 1 and recordings.memory():
                raise torch.OutOfMemoryError
            return super().forward(x)

    with ModelPool(module := Full(4, 4), 1, replay=True) as pool:
        recordings = pool._torch._placed[0].recordings
        pool.warm_up(rows())
        assert recordings.memory()
        check(pool, module, rows(2))


def test_state_behind_the_standard_library_or_on_a_weight_is_guarded(recorded, monkeypatch):
    settings = functools.lru_cache(lambda: SimpleNamespace(scale=1.0))

    def forward(m, x):
        return m.layer(x) * settings().scale * m.layer.bias.scale * float(os.getenv("SCALE", "1"))

    module = net(forward)
    module.layer.bias.scale = 1.0
    with ModelPool(module, 1, replay=True) as pool:
        for change in (
            lambda: setattr(settings(), "scale", 2.0),
            settings.cache_clear,
            lambda: setattr(module.layer.bias, "scale", 3.0),
            lambda: monkeypatch.setenv("SCALE", "5"),
        ):
            pool.warm_up(rows())
            assert replays(pool, module) == 1, pool.stats()
            change()
            assert replays(pool, module) == 0


def test_state_in_a_module_or_an_event_is_guarded(recorded, monkeypatch):
    first, second, event = ModuleType("first"), ModuleType("second"), threading.Event()
    first.scale = second.scale = 1.0
    monkeypatch.setitem(sys.modules, "first", first)

    def forward(m, x):
        from first import scale

        return m.layer(x) * scale * second.scale + event.is_set()

    with ModelPool(module := net(forward), 1, replay=True) as pool:
        for change in (
            lambda: vars(first).update(scale=2),
            lambda: vars(second).update(scale=2),
            event.set,
        ):
            pool.warm_up(rows())
            assert replays(pool, module) == 1, pool.stats()
            change()
            assert replays(pool, module) == 0


def test_an_object_that_cannot_be_seen_into_stops_replay_only_if_it_is_used(recorded):
    import ctypes

    module = net(lambda m, x: m.layer(x) * m.cell.value, cell=ctypes.c_float(2), spare=iter([]))
    with ModelPool(module, 1, replay=True) as pool:
        assert (replays(pool, module, times=10), "model.cell" in reasons(pool)) == (0, True)
    with ModelPool(module := net(cell=ctypes.c_float(2), spare=iter([])), replay=True) as pool:
        assert replays(pool, module, times=10)


def test_a_recording_is_checked_again_after_an_update(recorded, model):
    with ModelPool(model, 1, replay=True) as pool:
        pool.warm_up(rows())
        with pool.updating():
            model.layer.bias.data.add_(1)
        assert replays(pool, model) == 1
        with pool.updating():  # as a change that no guard sees would be
            (recording,) = pool._torch._placed[0].recordings.cache.recordings.values()
            recording.shift = 1.0
        assert replays(pool, model) == 0


def test_each_value_of_a_context_variable_has_recordings_of_its_own(recorded):
    tenant = contextvars.ContextVar("tenant", default=1)
    module = net(lambda m, x: m.layer(x) * tenant.get())
    with ModelPool(module, 1, replay=True, max_batch_size=4) as pool:
        for value in (1, 2, 3) * 8:
            tenant.set(value)
            found = replays(pool, module)
        assert (found, recorded.sizes) == (1, [1] * 3)


def test_a_compiled_model_is_proved_on_the_original_and_recorded_fused(recorded, model):
    import torch

    with ModelPool(torch.compile(model, backend="eager"), 1, replay=True, max_batch_size=4) as pool:
        pool.warm_up(rows())
        assert (recorded.fused >= 3, replays(pool, model)) == (True, 1)
        assert joined(pool, [rows() for _ in range(4)])[1] == 0


def test_padded_calls_are_replayed_and_cut_back(recorded):
    import torch

    module = net(lambda m, x: (y := m.layer(x).cumsum(1), y[:, 0]))
    with ModelPool(module, 2, replay=True, max_batch_size=8, pad=0) as pool:
        pool.warm_up(torch.rand(1, 40, 4))
        before = pool.stats()["replayed"]
        xs = [torch.rand(1, n, 4) for n in (1, 7, 16, 17, 30, 33, 40)]
        torch.testing.assert_close(joined(pool, xs)[0], list(map(module, xs)))
        assert pool.stats()["replayed"] - before == len(xs)


@pytest.mark.simulated_gpus(1)
def test_a_recording_copies_each_callers_rows_and_pads_them():
    """Its graph copies the input through the GPU to the output, which the simulator can run."""
    import torch

    from threadctx._driver import graphs, streams
    from threadctx._libraries.torch.arguments import Describer
    from threadctx._libraries.torch.replaying import Port, Recording

    with gpu_context(0):
        stream, whole = streams.new_stream(blocking=False), torch.empty(4, 3, dtype=torch.int64)
        pinned, on_gpu = graphs.PinnedMemory(stream, 192), cuda.alloc(96)

        def work():
            stream.upload(on_gpu, pinned.start, 96)
            stream.download(pinned.start + 96, on_gpu, 96)

        recording = Recording(graphs.Graph(stream, work), streams.DEFAULT_STREAM)
    recording.size, recording.outputs = 4, [Port(whole, pinned.start + 96, 4, None)]
    recording.inputs = [Port(whole, pinned.start, 4, torch.full([3], 9).numpy().tobytes())]
    describer = Describer("cpu", 9, 4, True)
    (item,) = describer.items([describer.raw((None,), {})], None, [[[7]]])
    (pair,), (row,) = recording.run(
        [describer.describe((torch.tensor([[1, 2], [3, 4]]).T,), {}), item]
    )
    assert (pair.tolist(), row.tolist()) == ([[1, 3, 9], [2, 4, 9]], [7, 9, 9])


def test_calls_inside_an_update_start_no_thread_and_a_wait_for_an_outsider_raises(model):
    import torch

    with ModelPool(model) as pool:
        x, threads = torch.ones(1, 4), threading.active_count()
        with pool.updating():
            assert all(pool.submit(x).done() for _ in range(50))
            assert threading.active_count() <= threads
            outsider = contextvars.Context().run(pool.submit, x)
            with pytest.raises(ThreadCtxError, match="wait for ever"):
                outsider.result()
        torch.testing.assert_close(outsider.result(), model(x))
