"""A call gives what the module's own would: on whichever thread, under any load, on each GPU."""

import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import program
from support.served import held
from support.split_gpu import import_torch
from support.torch_models import check, devices, joined, net, reasons, rows, settle

from threadctx import ThreadCtxError
from threadctx.integrations.torch import ModelPool

LOCAL = threading.local()


@devices
def test_one_thread_runs_the_models_python_and_closing_joins_it(device):
    seen, before = set(), set(threading.enumerate())
    module = net(lambda m, x: seen.add(threading.current_thread()) or m.layer(x), device)
    with ThreadPoolExecutor(8) as threads:
        with ModelPool(module, 4, replay=True, max_batch_size=4) as pool:
            list(threads.map(pool, [rows()] * 100))
        assert [each for each in set(threading.enumerate()) - before if "pool" in each.name] == []
    assert [each.name for each in seen] == ["threadctx pool"]


@devices
def test_a_callers_variables_and_default_device_go_with_its_call(device):
    import torch

    tenant = contextvars.ContextVar("tenant", default=0)

    class Module(torch.nn.Module):
        def forward(self, x):
            return x * tenant.get() * getattr(LOCAL, "gain", 1) + torch.zeros(1)

    def ask(n):
        tenant.set(n % 3)
        LOCAL.gain = n
        with torch.device(device):
            return pool.submit(torch.ones(1, 1)).result().item()

    with ModelPool(Module(), devices=device, replay=True, max_batch_size=8) as pool:
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(ask, range(100))) == [n % 3 * n for n in range(100)]


@pytest.mark.torch
def test_a_thread_local_that_is_found_late_refuses_one_call():
    LOCAL.gain = 3
    with ModelPool(net(lambda m, x: x * getattr(LOCAL, "gain", 1))) as pool:
        with pytest.raises(ThreadCtxError, match="ContextVar"):
            pool(rows())
        assert pool(rows() * 0 + 1)[0, 0] == 3


@devices
def test_changes_to_its_arguments_reach_the_caller(device):
    import torch

    def forward(m, x, state):
        state["seen"].append(len(state["seen"]))
        state["total"] = state.get("total", 0) + x
        return x.add_(1) * 0

    with ModelPool(net(forward, device), replay=True, max_batch_size=4) as pool:
        x, state = torch.zeros(1, 4), {"seen": (seen := [])}
        for _ in range(8):
            pool(x, state)
    assert (seen, state["total"].tolist(), x.tolist()) == ([*range(8)], [[28] * 4], [[8] * 4])


@devices
def test_what_is_learnt_of_one_layout_says_nothing_of_another(device):
    import torch

    def forward(m, x, enrol=False):
        if enrol:
            m.count.add_(len(x))
        return m.layer(x)

    module = net(forward, device, count=torch.nn.Buffer(torch.zeros(())))
    with ModelPool(module, replay=True, max_batch_size=8) as pool:
        pool.warm_up(rows())
        for _ in range(4):
            joined(pool, [{"x": rows(), "enrol": True}] * 8)
        assert (module.count.item(), joined(pool, [rows()] * 8)[1]) == (32, 0)


@devices
def test_hooks_unused_flags_and_a_variable_that_is_put_back_stop_nothing(device):
    import torch

    depth, softmax = contextvars.ContextVar("depth"), torch.nn.Softmax(1)

    def forward(m, x):
        token = depth.set(2)
        try:
            return softmax(m.layer(x)) * depth.get()
        finally:
            depth.reset(token)

    module = net(forward, device).train()
    module.layer.register_forward_hook(lambda layer, given, result: result + 1)
    with ModelPool(module, replay=True, max_batch_size=4) as pool:
        pool.warm_up(rows())
        for _ in range(3):
            with pool.updating():
                module.layer.bias.data.normal_()
            answers, alone = joined(pool, xs := [rows() for _ in range(4)])
            torch.testing.assert_close(answers, [module(x.to(device)).cpu() for x in xs])
        assert (alone, pool.stats()["replayed"]) == (0, 12 * (device == "cuda")), pool.stats()


@devices
@pytest.mark.filterwarnings("ignore")
def test_watching_changes_no_script_or_compiled_function(device):
    import torch

    @torch.compile(backend="eager", fullgraph=True)
    def compiled(x):
        return x + torch.compiler.is_compiling()

    script = torch.jit.script(torch.nn.Linear(4, 4))
    for module in (
        net(lambda m, x: compiled(x), device),
        net(lambda m, x: torch.cond(x.sum() > 2, torch.sin, torch.cos, (x,)), device),
        net(lambda m, x: m.script(x), device, script=script),
        script.to(device),
    ):
        with ModelPool(module, replay=True, max_batch_size=4) as pool:
            check(pool, module, rows(), times=6)
            assert joined(pool, [rows(), rows()])[1] == 2
    assert compiled(torch.zeros(1, 4, device=device)).min() == 1


@devices
def test_pools_that_share_a_layer_share_its_locks_and_its_failed_update(device):
    import torch

    def keeps(m, x):
        m.kept = x * 2
        time.sleep(0.001)
        return m.kept + 0 * m.layer.bias

    module = net(keeps, device)
    with ModelPool(module) as one, ModelPool(torch.nn.Sequential(module)) as other:
        futures = [(one, other)[n % 2].submit(rows() * 0 + n) for n in range(40)]
        assert [future.result()[0, 0] for future in futures] == [*range(0, 80, 2)]
        with one.updating():
            waiting = contextvars.Context().run(other.submit, rows())
            time.sleep(0.1)
            assert not waiting.done()
        waiting.result()
        with pytest.raises(OSError), one.updating():
            raise OSError  # before any change
        other(rows())
        with pytest.raises(OSError), one.updating():
            module.layer.bias.data.add_(1)
            raise OSError
        for pool in (one, other):
            with pytest.raises(ThreadCtxError, match="half old and half new"):
                pool(rows())
        with one.updating():
            pass
        other(rows())
    assert "data" not in vars(torch.Tensor)


@pytest.mark.torch
def test_a_model_that_calls_its_own_pool_raises_and_an_interrupted_call_holds_updates_back():
    with ModelPool(net(lambda m, x: pool(x))) as pool:
        with pytest.raises(ThreadCtxError, match="wait for ever"):
            pool(rows())
        with held(pool):
            pass


def awkward_model():
    import torch

    module = net(lambda m, x: m.shortcut(x) * m.layer.weight.scale, lock=threading.Lock())
    module.shortcut, module.layer.weight.scale = lambda x: x + module.layer(x), 3.0
    module.norm = torch.nn.BatchNorm1d(4).eval()
    return module


def ways_to_write():
    import torch

    def fused_step(module):
        module.layer(torch.rand(3, 4).to(module.layer.weight)).sum().backward()
        torch.optim.Adam(module.layer.parameters(), 0.5, fused=True).step()

    return [
        fused_step,
        lambda module: module.layer.weight.data.mul_(2),
        lambda module: module.state_dict()["layer.bias"].data[1:].add_(1),
        lambda module: module.layer.bias.detach().add_(1),
    ]


@pytest.mark.torch
def test_a_copy_is_faithful_and_follows_every_write():
    import torch

    from threadctx._libraries.torch.weight_sync import WeightSync

    module, cpu, x = awkward_model(), torch.device("cpu"), rows()
    sync = WeightSync(module, cpu)
    sync.refresh()
    copy, alias = sync.copy_to(cpu), module.layer.bias.data[:2]
    for write in [*ways_to_write(), lambda _: alias.add_(1)]:
        assert module.layer.weight.data.sum().isfinite() and not sync.is_stale()
        write(module)
        assert (sync.is_stale(), torch.equal(copy(x), module(x))) == (True, False)
        assert (sync.refresh(), torch.equal(copy(x), module(x))) == (True, True)
    assert torch.equal(
        torch.compile(lambda x: x.data + 1, backend="eager", fullgraph=True)(x), x + 1
    )


@pytest.mark.parametrize("home", ["cuda", "cpu"])
@pytest.mark.real_gpus
def test_every_gpu_gives_the_same_answer(home):
    import_torch()
    with ModelPool(module := awkward_model().to(home), 3, devices="all", replay=True) as pool:
        pool.warm_up(rows())
        for write in ways_to_write():
            write(module)
            check(pool, module, rows(), times=6)
        assert (pool.stats()["replayed"], "on_one_gpu_because" in pool.stats()) == (24, False)


@pytest.mark.real_gpus
def test_what_cannot_be_copied_is_served_on_one_gpu():
    import_torch()

    class Uncopyable:
        def __deepcopy__(self, memo):
            raise TypeError("not this one")

    with ModelPool(module := net(None, "cuda", part=Uncopyable()), devices="all") as pool:
        check(pool, module, rows(), times=6)
        assert "not this one" in pool.stats()["on_one_gpu_because"]


@pytest.mark.real_gpus
def test_no_other_gpu_gets_a_context():
    torch = import_torch()
    with ModelPool(net(), devices="cuda1", replay=True, max_batch_size=8) as pool:
        for _ in range(3):
            list(pool.map(torch.rand(50, 1, 4)))
            settle(pool)
        assert pool.stats()["replayed"]
    assert not torch._C._cuda_hasPrimaryContext(0)


@pytest.mark.real_gpu
def test_a_recording_owns_all_that_it_uses_or_is_refused():
    import cupy
    import torch

    def doubled(m, x):
        cupy.multiply(cupy.asarray(x), 2, out=cupy.asarray(y := torch.empty_like(x)))
        return y

    def forces(m, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(m.layer(x).tanh().sum(), x)[0]

    for forward, reason in (
        (doubled, "cupy"),
        (lambda m, x: torch.fft.rfft(x).abs(), "not known to be safe to record"),
        (forces, None),
    ):
        with ModelPool(module := net(forward, "cuda"), 1, replay=True) as pool:
            for _ in range(12):
                check(pool, module, rows(64))
                torch._C._cuda_clearCublasWorkspaces()
                torch.cuda.empty_cache()
            assert reason in reasons(pool) if reason else pool.stats()["replayed"], reasons(pool)


@pytest.mark.real_gpu
def test_memory_depends_on_neither_callers_nor_the_order_of_lengths():
    import torch

    layers = torch.nn.Embedding(100, 384), torch.nn.Linear(384, 1536), torch.nn.Linear(1536, 4)
    module, sizes = torch.nn.Sequential(*layers).cuda(), []
    for lengths in (range(320, 0, -64), range(64, 321, 64)):
        with ModelPool(module, 2, replay=True, max_batch_size=64) as pool:
            for length in lengths:
                pool.warm_up(torch.ones(1, length, dtype=torch.long))
            sizes.append(pool.stats()["memory"][0])
    with ModelPool(module) as pool:
        pool(x := torch.ones(1, 8, dtype=torch.long))
        before = torch.cuda.memory_allocated()
        for thread in [ThreadPoolExecutor(1) for _ in range(16)]:
            thread.submit(pool, x).result()
        assert (sizes[1] < 1.5 * sizes[0], torch.cuda.memory_allocated() <= before) == (
            True,
            True,
        ), sizes


@pytest.mark.real_gpu
def test_a_sticky_error_fails_later_calls_at_once():
    source = """
        import torch, threadctx
        from threadctx.integrations.torch import ModelPool

        class Checked(torch.nn.Module):
            def forward(self, x):
                torch._assert_async(x.min() >= 0)
                return x + 1

        with ModelPool(Checked(), devices="cuda0") as pool:
            for x in (1, -1, 1):
                try:
                    print(int(pool(torch.full([1], x))), end=" ")
                except Exception as error:
                    print(isinstance(error, threadctx.DriverError), end=" ")
        print(*threadctx.failing_gpus())
    """
    assert program(source).stdout.split()[-4:] == ["2", "False", "True", "0"]
