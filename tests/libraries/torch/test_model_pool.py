"""ModelPool gives what the module would. On a GPU that is tested with replay."""

import asyncio
import collections
import contextlib
import dataclasses
import itertools
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import cuda, on_thread
from support.served import held, together
from support.split_gpu import import_torch
from support.torch_models import check, devices, net, reasons, rows, settle

from threadctx import ThreadCtxError
from threadctx._driver import graphs
from threadctx.integrations.torch import ModelPool

SCALE = 1.0
SETTINGS = types.SimpleNamespace(shift=0.0)


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    inside: object
    label: str = "box"


@devices
def test_it_is_called_as_the_module_is(device):
    import torch

    def forward(m, pair, *, extra, power=2):
        y = m.layer(pair.left) + pair.right[0] * extra["x"] ** power
        return {"box": Box(y), "both": (y, None, [y.argmax(1)]), "top": y.max(1)}

    module = net(forward, device)
    with ModelPool(module, 1, replay=True, max_batch_size=8) as pool:
        for home, _ in itertools.product({"cpu", device}, range(10)):
            calls = [
                (Pair(rows(n).to(home), [rows(4, n).to(home).T]), {"x": rows(n).to(home)})
                for n in (1, 2)
            ]
            with held(pool):
                futures = [pool.submit(pair, extra=extra, power=3) for pair, extra in calls]
            for future, (pair, extra) in zip(futures, calls):
                got, moved = future.result(), Pair(pair.left.to(device), [pair.right[0].to(device)])
                y = module(moved, extra={"x": extra["x"].to(device)}, power=3)["box"].inside.to(
                    home
                )
                torch.testing.assert_close(
                    [got["box"].inside, got["top"].values], [y, y.max(1).values]
                )
                assert (got["box"].label, got["both"][0] is got["box"].inside, got["both"][1]) == (
                    "box",
                    True,
                    None,
                )
                assert not got["box"].inside.requires_grad
            settle(pool)
        stats = pool.stats()
    assert sum(stats["not_batched_because"].values()) <= 16 * (device == "cuda") + 4, stats
    assert (stats["replayed"] > 0) == (device == "cuda"), stats


@pytest.mark.real_gpu
def test_the_model_has_a_context_on_a_new_worker():
    seen = []
    module = net(lambda m, x: seen.append(cuda.current()) or m.layer(x), "cuda")
    with ModelPool(module, 1) as pool:
        pool.submit(rows().cuda()).result()
    assert seen == [cuda.current()]


@devices
def test_the_callers_autocast_and_half_precision(device):
    import torch

    module, x = net(device=device), rows()
    with ModelPool(module, 1, replay=True, max_batch_size=4) as pool:
        for _ in range(6):
            with held(pool):
                plain = pool.submit(x)
                with torch.autocast(device, torch.bfloat16), torch.inference_mode():
                    cast = pool.submit(x)
            assert (plain.result().dtype, cast.result().dtype) == (torch.float32, torch.bfloat16)
            with torch.autocast(device, torch.bfloat16, cache_enabled=False):
                module.layer.weight.data.add_(1)
                check(pool, module, x)
        for dtype in (torch.float16, torch.bfloat16):
            with pool.updating():
                module.to(dtype)
            before = pool.stats()["replayed"]
            check(pool, module, x.to(dtype), times=40)
            assert (pool.stats()["replayed"] > before) == (device == "cuda")


def changes(device):
    import torch

    nn, here = torch.nn, globals()
    return {
        "an attribute": lambda m, _: setattr(m, "scale", 3.0),
        "a new attribute": lambda m, _: setattr(m, "factor", 3.0),
        "a class's attribute": lambda m, _: setattr(type(m), "factor", 3.0),
        "a nested object": lambda m, _: m.config.sizes.append(2.0),
        "a CPU tensor": lambda m, _: m.host.data.fill_(3),
        "a NumPy array": lambda m, _: m.array.fill(3),
        "a global": lambda m, _: here.update(SCALE=SCALE + 1),
        "a global's attribute": lambda m, _: setattr(SETTINGS, "shift", SETTINGS.shift + 1),
        "a closure": lambda m, set_cell: set_cell(5.0),
        "new data": lambda m, _: setattr(m.layer.weight, "data", torch.rand(4, 4, device=device)),
        "transposed data": lambda m, _: setattr(m.layer.weight, "data", m.layer.weight.data.t()),
        "a state dict": lambda m, _: m.layer.load_state_dict(nn.Linear(4, 4).state_dict()),
        "a layer": lambda m, _: setattr(m, "layer", nn.Linear(4, 4).to(device).eval()),
        "a layer's class": lambda m, _: setattr(m.act, "__class__", nn.Sigmoid),
        "a method": lambda m, _: setattr(m.act, "forward", torch.exp),
        "a hook": lambda m, _: m.layer.register_forward_hook(lambda *seen: seen[2] + 1),
        "training mode": lambda m, _: m.train(),
    }


def changeable(device):
    import torch

    cell = 1.0

    def set_cell(value):
        nonlocal cell
        cell = value

    def forward(m, x):
        y = m.act(m.layer(x)) * m.scale * m.factor * m.host * float(m.array[0]) * SCALE * cell
        return y + sum(m.config.sizes) + SETTINGS.shift + m.training

    config = types.SimpleNamespace(sizes=[1.0])
    parts = {"host": torch.tensor(2.0), "array": np.ones(2), "act": torch.nn.Tanh()}
    return net(forward, device, scale=2.0, config=config, **parts), set_cell


@pytest.mark.torch
def test_the_guards_see_every_change_that_a_recording_would_miss():
    import torch

    from threadctx._libraries.torch.snapshots import sees_tensor_headers

    settings = {"a precision flag": lambda *_: torch.set_float32_matmul_precision("high")}
    for name, change in {**changes("cpu"), **settings}.items():
        module, set_cell = changeable("cpu")
        with ModelPool(module, max_batch_size=2) as pool:
            pool.warm_up(rows())
            learner = pool._torch._placed[0].learner
            assert (name, learner.has_changed(), len(learner.layouts)) == (name, False, 1)
            change(module, set_cell)
            # Values that are on the model's own device need no guard.
            is_value = name in ("a CPU tensor", "a state dict")
            assert (name, learner.has_changed()) == (name, not is_value)
    torch.set_float32_matmul_precision("highest")
    assert sees_tensor_headers()


@pytest.mark.parametrize(
    "gpus",
    [
        pytest.param(None, marks=pytest.mark.real_gpu),
        pytest.param([1, 2], marks=pytest.mark.real_gpus),
    ],
    ids=str,
)
def test_replay_follows_every_change(gpus):
    import_torch()
    for (name, change), is_announced in itertools.product(changes("cuda").items(), (False, True)):
        if gpus and is_announced:
            continue
        module, set_cell = changeable("cuda")
        with ModelPool(module, len(gpus or [0]), devices=gpus, replay=True) as pool:
            pool.warm_up(x := rows())
            before = pool.stats()["replayed"]
            check(pool, module, x, times=4)
            assert pool.stats()["replayed"] == before + 4, (name, pool.stats())
            with pool.updating() if is_announced else contextlib.nullcontext():
                change(module, set_cell)
            print(name)
            check(pool, module, x, times=24)
            assert pool.stats()["replayed"] > before + 4, pool.stats()


def impure_models(device):
    import torch

    seen, ticks, flips = [], itertools.count(), np.random.default_rng(0)

    def count(m, x):
        m.calls += 1
        return x + m.calls

    def accumulate(m, x):
        return x + m.total.data.add_(1)

    total = torch.nn.Buffer(torch.zeros(1))
    return {
        "it changes model.calls": net(count, device, calls=0),
        "a lasting tensor, at " + __file__: net(accumulate, device, total=total),
        "it changes seen": net(lambda m, x: (seen.append(1), x + len(seen))[1], device),
        "cannot see into ticks": net(lambda m, x: x + next(ticks), device),
        "it calls perf_counter": net(lambda m, x: x + time.perf_counter() % 1 * 1e3, device),
        "random numbers, at ": net(lambda m, x: x + torch.rand_like(x), device),
        "draws random numbers, at": net(lambda m, x: x + torch.rand([]).item(), device),
        "it draws random numbers,": net(lambda m, x: x + random.random(), device),
        "it draws random numbers": net(lambda m, x: x + flips.random(), device),
        "np.random": net(lambda m, x: x + np.random.rand(), device),
    }


@devices
def test_state_and_random_draws_are_neither_replayed_nor_joined(device):
    for number, (reason, module) in enumerate(impure_models(device).items()):
        with ModelPool(module, 2, replay=True, max_batch_size=8) as pool:
            zero = rows() * 0
            values = [pool(zero)[0, 0].item() for _ in range(8)]
            values += [future.result()[0, 0].item() for future in together(pool, [zero] * 8)]
            assert (len(set(values)), pool.stats()["replayed"]) == (16, 0), reason
            assert reason in reasons(pool)
            assert number > 3 or max(values) - min(values) == 15  # it ran once for each call


@devices
def test_a_draw_that_is_never_used_is_harmless(device):
    import torch

    with ModelPool(
        module := net(lambda m, x: (torch.rand([]), m.layer(x))[1], device), max_batch_size=4
    ) as pool:
        check(pool, module, x := rows(), times=3)
        assert [future.exception() for future in together(pool, [x] * 4)] == [None] * 4
        assert pool.stats()["not_batched_because"] == {}


@pytest.mark.real_gpu
def test_what_depends_on_data_stays_right():
    import torch

    def branch(m, x):
        return m.layer(x) if x.sum() > 2 else -x

    for reason, forward in {
        f"the host, at {__file__}:{branch.__code__.co_firstlineno + 1}": branch,
        "the GPU and the host": lambda m, x: x[x > 0.5],
        "GPU and the host": lambda m, x: x + torch.tensor([1.0], device="cuda"),
        "the GPU and the": lambda m, x: x + torch.ones(1).to("cuda", non_blocking=True),
    }.items():
        with ModelPool(module := net(forward, "cuda"), 1, replay=True) as pool:
            for _ in range(20):
                check(pool, module, rows())
            assert (pool.stats()["replayed"], reason in reasons(pool)) == (0, True), pool.stats()
        assert torch.rand(2, device="cuda").tolist() != torch.rand(2, device="cuda").tolist()
    with ModelPool(module := net(lambda m, x, k: x * k, "cuda"), 1, replay=True) as pool:
        for k in (2, 2.5, 0.0, True) * 12:
            check(pool, module, rows(), k=k)
        assert pool.stats()["replayed"] > 12


@pytest.mark.real_gpu
def test_recording_disturbs_no_other_thread():
    import torch

    def neighbours():
        ones, graph = torch.ones(1 << 22, device="cuda"), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        total = torch.rand(8, device="cuda").sum().item() + ones.sum().item()
        with torch.cuda.graph(graph):
            ones += 1
        graph.replay()
        return total > 1 << 22 and ones[0].item() == 2

    outcomes, make_graph = [], graphs.Graph

    def with_neighbours(stream, work):
        return make_graph(stream, lambda: (work(), outcomes.append(on_thread(neighbours))))

    with ModelPool(module := net(device="cuda"), 1, replay=True) as pool:
        graphs.Graph = with_neighbours
        check(pool, module, rows(), times=10)
        assert (outcomes, pool.stats()["replayed"] > 3) == ([True], True), pool.stats()


@pytest.mark.real_gpu
def test_the_callers_stream_memory_and_closing():
    import torch

    module = net(lambda m, x: m.layer(x).repeat(1, 1 << 20).sum(1, keepdim=True) + x, "cuda")
    with torch.no_grad():
        module(rows().cuda())
    with ModelPool(module, 1, replay=True) as pool, torch.cuda.stream(torch.cuda.Stream()):
        kept = []
        pool.warm_up(torch.zeros(1, 4, device="cuda"))
        for n in range(12):
            x = torch.zeros(1, 4, device="cuda")
            torch.cuda._sleep(5_000_000)
            kept.append((x.add_(n).clone(), pool(x)))
            x.zero_()
        for x, answer in kept:
            torch.testing.assert_close(answer, module(x), rtol=1e-3, atol=1)
        assert pool.stats()["replayed"] == 12
    del kept, x, answer
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    for _ in range(3):
        pool = ModelPool(module, 1, replay=True)
        pool.warm_up(rows())
        assert torch.cuda.memory_reserved() > reserved + (8 << 20)
        del pool
        assert torch.cuda.memory_reserved() <= reserved + (2 << 20)

    total = torch.cuda.get_device_properties(0).total_memory
    with ModelPool(module, 1, replay=True) as pool:
        pool.warm_up(rows(16))
        limit = torch.cuda.memory_reserved() - pool.stats()["memory"][0] + (400 << 20)
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(limit / total)
        for _ in range(10):  # it fits only without the recording
            pool(rows(17))
            settle(pool)
        assert "no memory to record" in reasons(pool)


@devices
def test_updates_are_whole_and_may_call_the_pool(device):
    import torch

    module, done = net(lambda m, x: x + m.layer.bias - m.other, device), threading.Event()
    module.other = torch.nn.Parameter(module.layer.bias.detach().clone())

    def keep_calling():
        while not done.is_set():
            assert pool(torch.zeros(1, 4)).abs().max() == 0

    with (
        ModelPool(module, 2, replay=True, max_batch_size=4) as pool,
        ThreadPoolExecutor() as threads,
    ):
        callers = [threads.submit(keep_calling) for _ in range(5)]
        try:
            for _ in range(20):
                with pool.updating():
                    module.layer.bias.data.fill_(5)
                    module.other.data.fill_(3)
                    inside = pool(zero := torch.zeros(1, 4)), asyncio.run(pool.acall(zero))
                    assert [each[0, 0].item() for each in inside] == [2, 2]
                    module.other.data.fill_(5)
                time.sleep(0.005)
        finally:
            done.set()
        assert [caller.exception() for caller in callers] == [None] * 5


@pytest.mark.parametrize("home", ["cuda", "cpu"])
@pytest.mark.real_gpus
def test_one_set_of_weights_on_each_gpu(home):
    torch = import_torch()
    module = net(lambda m, x: m.tied(m.layer(x)), tied=torch.nn.Linear(4, 4))
    module.tied.weight = module.layer.weight
    with ModelPool(module.to(home), 6, devices="all", replay=True) as pool:
        for placed in pool._torch._placed:
            assert placed.module.tied.weight is placed.module.layer.weight
            assert cuda.device_of(placed.module.layer.weight.data_ptr()) == placed.device.index
        for x in (rows(), rows().to("cuda:2")):
            pool.warm_up(x)
            with pool.updating():
                module.layer.weight.data.mul_(2)
            before = pool.stats()["replayed"]
            check(pool, module, x, times=6)
            assert pool.stats()["replayed"] == before + 6
        assert pool.stats()["devices"] == {0: 4, 1: 4, 2: 4}


@pytest.mark.parametrize(
    "gpus",
    [
        pytest.param(None, marks=pytest.mark.real_gpu),
        pytest.param("all", marks=pytest.mark.real_gpus),
    ],
    ids=str,
)
def test_ten_thousand_calls_beside_updates_and_training(gpus):
    torch = import_torch()

    def forward(m, x):
        return m.rnn(m.layer(x))[0].mean(1) + m.offset

    module = net(
        forward,
        "cuda",
        rnn=torch.nn.GRU(4, 16, batch_first=True),
        offset=torch.nn.Parameter(torch.zeros(1)),
    )
    xs = [torch.rand(1 + n % 2, 2 + n % 3, 4) for n in range(30)]
    with torch.no_grad():
        right = [module(x.cuda()).cpu() for x in xs]
    version, done = [0], threading.Event()

    def ask(seed):
        for n in random.Random(seed).choices(range(30), k=313):
            least, offset = version[0], pool(xs[n]) - right[n]
            assert (offset - offset[0, 0].round()).abs().max() < 5e-3
            assert least <= offset[0, 0].round() <= version[0] + 1

    def train():
        other = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Dropout()).cuda()
        optimizer = torch.optim.SGD(other.parameters(), 0.01)
        while not done.wait(0.01):
            other(torch.randn(8, 64, device="cuda")).sum().backward()
            optimizer.step()
            if not gpus:  # the split GPU's other contexts are not green
                torch.cuda.synchronize()
            with pool.updating(), torch.no_grad():
                module.offset += 1
            version[0] += 1

    with (
        ModelPool(module, 6, devices=gpus, replay=True, max_batch_size=16) as pool,
        ThreadPoolExecutor(33) as threads,
    ):
        trainer = threads.submit(train)
        try:
            list(threads.map(ask, range(32)))
        finally:
            done.set()
        trainer.result()
        stats = pool.stats()
    print(stats, version)
    assert (stats["replayed"] > 7000, stats["batches"] < stats["calls"], version[0] > 5) == (
        True,
    ) * 3


@devices
def test_transformers_inputs_and_outputs(device):
    import torch
    import transformers as hf

    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
    for kind in ("bert", "gpt2"):
        model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **sizes)).to(device).eval()
        with ModelPool(model, 1, replay=True, max_batch_size=4) as pool:
            for _ in range(8):
                masks = [(torch.arange(6) < n).long()[None] for n in (3, 6, 5)]
                batch = [
                    hf.BatchEncoding(
                        {"input_ids": torch.randint(50, (1, 6)), "attention_mask": mask}
                    )
                    for mask in masks
                ]
                with held(pool):
                    futures = [pool.submit(**tokens) for tokens in batch]
                for future, tokens in zip(futures, batch):
                    got, right = future.result(), model(**tokens.to(device))
                    assert (type(got), list(got), got[0] is got.last_hidden_state) == (
                        type(right),
                        list(right),
                        True,
                    )
                    torch.testing.assert_close(got[0], right[0].cpu(), rtol=1e-3, atol=1e-4)
                settle(pool)
            stats = pool.stats()
        assert sum(stats["not_batched_because"].values()) <= 15, stats
        assert (stats["replayed"] > 0) == (device == "cuda"), stats


@devices
def test_compiled_modules(device):
    import torch

    module = net(device=device)
    for options in ({"backend": "eager"}, {"mode": "reduce-overhead"}):
        for replay in (False, True):
            with ModelPool(
                torch.compile(module, **options), replay=replay, max_batch_size=4
            ) as pool:
                check(pool, module, x := rows(), times=8)
                for future in together(pool, [x, x, rows()])[:2]:
                    torch.testing.assert_close(future.result(), pool(x))
                assert (pool.stats()["replayed"] > 0) == (replay and device == "cuda")
    if device == "cuda":
        inner = torch.compile(lambda x: x.sin() + 1, mode="reduce-overhead")
        with ModelPool(net(lambda m, x: inner(x), device)) as pool:
            with pytest.raises(ThreadCtxError, match="give replay=True"):
                pool(rows())
    module.layer.compile(mode="reduce-overhead")
    with pytest.raises(ThreadCtxError, match="give replay=True"):
        ModelPool(module)


@pytest.mark.torch
def test_all_gpus_means_the_cpu_where_there_is_none_and_misuse():
    check(ModelPool(module := net(), devices="all", replay=True), module, rows())
    with pytest.raises(TypeError, match="use ReplicaPool"):
        ModelPool(abs)
    with pytest.raises(ThreadCtxError, match="is on meta"):
        ModelPool(net(device="meta"))
