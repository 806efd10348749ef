import asyncio
import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from functools import partial

import pytest
from support import cuda, in_fork, on_thread, program

from threadctx import (
    DeviceError,
    GpuThreadPoolExecutor,
    ThreadCtxError,
    bind_thread,
    capture,
    driver,
    gpu_context,
    load_once,
)
from threadctx.testing import inject_error


@pytest.mark.simulated_gpus(2)
def test_once_for_each_gpu():
    loads, together = [], threading.Barrier(8, timeout=30)

    @load_once
    def model():
        loads.append(driver.get_device())
        threading.Event().wait(0.05)  # the other threads arrive meanwhile
        return driver.get_device()

    def work(device):
        together.wait()
        return gpu_context(device)(model)()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, [0, 1] * 4)) == [0, 1] * 4
    assert sorted(loads) == [0, 1]


def test_a_failure_is_retried_and_a_fork_loads_again():
    outcomes = iter([0, 1, 2])
    model = load_once(lambda: 1 / next(outcomes))
    with pytest.raises(ZeroDivisionError):
        model()
    assert (model(), model(), in_fork(model)) == (1, 1, 0.5)


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_parallel_gpus_load_side_by_side_and_reload_together():
    together, freed_on = threading.Barrier(2, timeout=30), []
    version, during_load = 1, together.wait

    class Model:
        def __init__(self):
            during_load()
            self.made = version, driver.get_device()

        def __del__(self):
            if hasattr(self, "made"):
                freed_on.append((*self.made, driver.get_device()))

    def served():
        with ThreadPoolExecutor(2) as pool:
            return [each.made for each in pool.map(lambda n: gpu_context(n)(model)(), (1, 2))]

    model = load_once(Model, parallel=True)
    model.reload()
    assert served() == [(1, 1), (1, 2)]

    outcomes = iter([1, 0])
    version, during_load = 2, lambda: 1 / next(outcomes)
    with pytest.raises(ZeroDivisionError):
        model.reload()
    assert (served(), [made[0] for made in freed_on]) == ([(1, 1), (1, 2)], [2])

    meanwhile = []
    version, during_load = 3, lambda: meanwhile.append(served())
    model.reload()
    assert (meanwhile, served()) == ([[(1, 1), (1, 2)]] * 2, [(3, 1), (3, 2)])
    assert [gpu for _, gpu, _ in freed_on] == [gpu for _, _, gpu in freed_on] != []


def test_a_reload_does_not_miss_a_first_load_that_is_under_way():
    weights, reading, finish = ["old"], threading.Event(), threading.Event()

    @load_once
    def model():
        read = weights[0]
        reading.set()
        assert finish.wait(60)
        return read

    with ThreadPoolExecutor(2) as pool:
        pool.submit(model)
        assert reading.wait(60)
        weights[0] = "new"
        reloading = pool.submit(model.reload)
        wait([reloading], 0.2)  # time enough to go wrong
        finish.set()
    assert (reloading.result(), model()) == (None, "new")


@pytest.mark.simulated_gpus(2)
def test_a_loader_that_binds_its_thread():
    loads = []
    model = load_once(lambda: loads.append(bind_thread(1)) or len(loads))
    assert on_thread(lambda: (model(), model())) == (1, 1)
    model.reload()
    assert (model(), gpu_context(1)(model)(), driver.get_device()) == (2, 2, None)


def test_what_cannot_be_a_loader():
    async def later():
        return 1

    model = load_once(later)
    assert asyncio.run(model()) == 1
    for mistake in (model, lambda: load_once("model.pt")):
        with pytest.raises(TypeError, match="plain function"):
            mistake()


class Gated:
    """A loader that stays in its turn until it is let go."""

    def __init__(self, then=object):
        self.started, self.finish, self.then, self.runs = (
            *(threading.Event() for _ in "12"),
            then,
            0,
        )

    def __call__(self):
        self.runs += 1
        self.started.set()
        assert self.finish.wait(60)
        return self.then()


@pytest.mark.simulated_gpus(4)
@pytest.mark.parametrize("action", ["call", "reload"])
def test_loaders_take_turns_across_gpus_and_functions(action):
    inside, most = [], []

    def loader():
        inside.append(None)
        time.sleep(0.02)
        most.append(len(inside))
        inside.pop()

    models = [load_once(loader) for _ in range(2)]
    calls = [gpu_context(gpu)(model) for model in models for gpu in range(4)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda call: call(), calls))
        if action == "reload":
            list(pool.map(lambda model: model.reload(), models))
    assert most == [1] * (8 if action == "call" else 16)


def test_only_a_call_that_must_load_waits_for_a_loader():
    slow, loaded = Gated(), load_once(object)
    first = loaded()
    with ThreadPoolExecutor(2) as pool:
        pool.submit(load_once(slow))
        assert slow.started.wait(60)
        waiting = pool.submit(load_once(object))
        assert (loaded(), load_once(int, parallel=True)()) == (first, 0)
        assert not wait([waiting], 0.2).done
        slow.finish.set()


def test_those_who_waited_for_a_copy_do_not_wait_for_the_next_loader():
    first, second = Gated(), Gated()
    model = load_once(first)
    with ThreadPoolExecutor(10) as pool:
        pool.submit(model)
        assert first.started.wait(60)
        pool.submit(load_once(second))
        waiters = [pool.submit(model) for _ in range(8)]
        wait(waiters, 0.2)
        first.finish.set()
        assert len({waiter.result(30) for waiter in waiters}) == 1
        second.finish.set()


@pytest.mark.parametrize(("error", "runs"), [(MemoryError, 1), (KeyboardInterrupt, 2)])
def test_waiters_share_a_failure_but_not_an_interrupt(error, runs):
    def fail_once():
        if loader.runs == 1:
            raise error

    model = load_once(loader := Gated(fail_once))
    with ThreadPoolExecutor(8) as pool:
        calls = [pool.submit(model) for _ in range(8)]
        wait(calls, 0.5)
        loader.finish.set()
    failures = sum(type(call.exception()) is error for call in calls)
    assert (loader.runs, failures) == (runs, 8 if error is MemoryError else 1)
    assert (model(), loader.runs) == (None, 2)


def by_completion(function):
    with ThreadPoolExecutor(3) as pool:
        return [done.result() for done in as_completed([pool.submit(function) for _ in "123"])][-1]


def by_map(function):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(lambda _: function(), "123"))[-1]


@pytest.mark.parametrize("call", [lambda inner: inner(), on_thread, by_map, by_completion])
def test_a_loader_may_call_another(call):
    inner = load_once(object)
    assert load_once(partial(call, inner))() is inner()


def test_a_loader_may_call_one_that_another_thread_has_asked_for():
    inner = load_once(object)
    outer = Gated(inner)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(load_once(outer))]
        assert outer.started.wait(60)
        calls.append(pool.submit(inner))
        wait(calls, 0.2)
        outer.finish.set()
    assert calls[0].result() is calls[1].result()


def test_a_loader_may_call_a_parallel_one_that_needs_its_turn():
    middle = Gated(load_once(object))
    outer = Gated(shared := load_once(middle, parallel=True))
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(load_once(outer)), pool.submit(shared)]
        for loader in (middle, outer):
            assert loader.started.wait(60)
        for loader in (middle, outer):
            loader.finish.set()
            wait(calls, 0.2)
    assert calls[0].result() is calls[1].result()


@pytest.mark.parametrize("call", [lambda inner: inner(), on_thread])
def test_a_loader_that_needs_itself_is_refused(call):
    model = load_once(lambda: call(model))
    with pytest.raises(ThreadCtxError, match="waits for its own result"):
        model()


def test_a_child_that_is_forked_during_a_load_can_load():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(load_once(slow := Gated()))
        assert slow.started.wait(60)
        assert in_fork(load_once(os.getppid)) == os.getpid()
        slow.finish.set()


@pytest.mark.any_gpu
def test_two_contexts_on_one_gpu_have_a_copy_each():
    model, contexts = load_once(cuda.alloc), [cuda.primary(0), cuda.private(), cuda.private()]
    for context in contexts * 2:
        cuda.push(context)
        assert cuda.context_of(model()) == context
        cuda.pop()


@pytest.mark.any_gpu
@pytest.mark.parametrize("scope", ["cuda0", "cpu"])
def test_a_reset_context_gets_a_new_copy(scope):
    loads = []

    @load_once
    def model():
        driver.set_device(0)
        loads.append(cuda.alloc())
        return loads[-1]

    for count in (1, 2):
        for _ in range(2):
            address = on_thread(gpu_context(scope)(model))
        assert (cuda.device_of(address), len(loads)) == (0, count)
        cuda.ok("cuDevicePrimaryCtxReset_v2", 0)


@pytest.mark.simulated_gpus(3)
@pytest.mark.parametrize("select", [driver.set_device, bind_thread])
def test_the_caller_keeps_its_gpu_whatever_the_loader_selects(select):
    model = load_once(lambda: (driver.get_device(), select(0))[0])
    for _ in range(2):
        for gpu in (1, 2, 0):
            with gpu_context(gpu):
                assert (model(), capture().device) == (gpu, gpu)
        model.reload()


@pytest.mark.simulated_gpus(1)
def test_a_copy_whose_gpu_work_fails_is_not_given_out():
    model = gpu_context(0)(load_once(iter(range(2)).__next__))
    with inject_error("cuCtxSynchronize", 700), pytest.raises(ThreadCtxError, match="Synchronize"):
        model()
    assert model() == 1


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
@pytest.mark.parametrize("parallel", [False, True])
def test_preload_and_unload(parallel):
    events = []

    class Model:
        def __init__(self):
            self.gpu, self.cycle = driver.get_device(), self
            events.append(("loaded", self.gpu))

        def __del__(self):
            events.append(("freed", self.gpu, driver.get_device()))

    model = load_once(Model, parallel=parallel)
    model.unload()
    model.preload("cuda1, CUDA:2")
    with GpuThreadPoolExecutor(devices=[1, 2]) as pool:
        assert set(pool.map(lambda _: model().gpu - driver.get_device(), range(8))) == {0}
    gc.disable()
    model.unload()
    assert sorted(events) == [("freed", 1, 1), ("freed", 2, 2), ("loaded", 1), ("loaded", 2)]
    assert (driver.get_device(), gpu_context(2)(model)().gpu, len(events)) == (None, 2, 5)


@pytest.mark.simulated_gpus(2)
def test_preload_means_every_gpu():
    gpus = []
    load_once(lambda: gpus.append(driver.get_device())).preload()
    assert gpus == [0, 1]


@pytest.fixture
def jax():
    os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=3", JAX_PLATFORMS="cpu")
    import jax

    return jax


@pytest.mark.jax
@pytest.mark.simulated_gpus(3)
def test_a_copy_follows_jaxs_own_choice(jax):
    model = load_once(lambda: jax.numpy.ones(2))
    for _ in range(2):
        for device in jax.devices():
            with jax.default_device(device):
                assert model().devices() == {device}
        model.reload()


class Pipeline:
    def __init__(self, weights):
        self.parts = {"layers": [weights]}

    def encode(self):
        return self.parts


@pytest.mark.jax
@pytest.mark.simulated_gpus(3)
@pytest.mark.parametrize(
    "wrap", [lambda x: x, Pipeline, lambda x: Pipeline(x).encode, lambda x: lambda: x]
)
def test_a_model_on_another_gpu_is_refused(jax, wrap):
    made = []

    def on(*gpus):
        arrays = [jax.device_put(1.0, jax.devices()[gpu]) for gpu in gpus]
        made.extend(map(weakref.ref, arrays))
        return wrap(arrays)

    with gpu_context(1):
        with pytest.raises(DeviceError, match=r'for cuda1.* on cuda0.*device="cuda"') as refusal:
            load_once(partial(on, 0))()
        assert (refusal.value.__traceback__ is not None, made[0]()) == (True, None)
        for gpus in ((), (1,), (0, 1), (0, 2)):
            assert load_once(partial(on, *gpus))() is not None
    for _ in range(2):  # with no scope, the loader chooses
        assert load_once(partial(on, 2))() is not None
        driver.set_device(0)


@pytest.mark.jax
@pytest.mark.simulated_gpus(3)
def test_a_model_may_hold_a_loader_that_has_copies_elsewhere(jax):
    weights = load_once(lambda: jax.numpy.ones(2))
    weights.preload([0])
    assert gpu_context(1)(load_once(lambda: Pipeline(weights)))().parts == {"layers": [weights]}


SENT_TO_WORKERS = """
    import os, threading, uuid
    from threadctx import load_once

    def define():
        global model
        @load_once
        def model():
            return uuid.uuid4().hex, threading.Lock()

    def task(_):
        from threadctx._loading.load_once import _received
        return os.getpid(), model()[0], len(_received)

    def check(run):
        loads = set()
        for step in (define, lambda: model(), define):
            step()
            results = set(run(task, range(12)))
            loads |= results
            assert len(results) == len({pid for pid, _, _ in results}), results
        assert len(loads) <= 4, loads
        print("once in each")
        return max(held for _, _, held in loads)
"""


@pytest.mark.joblib
def test_a_loader_from_the_main_script_loads_once_in_each_joblib_worker():
    source = """
    from joblib import Parallel, delayed
    held = check(lambda task, items: Parallel(2, batch_size=1)(map(delayed(task), items)))
    assert held == 1  # the workers dropped the loader that was defined again
    """
    assert program(SENT_TO_WORKERS + source).stdout == "once in each\n"


@pytest.mark.distributed
def test_and_in_each_dask_worker():
    source = """
    from distributed import Client
    with Client(n_workers=2, threads_per_worker=2, dashboard_address=None) as client:
        check(lambda task, items: client.gather(client.map(task, items, pure=False)))
    """
    assert program(SENT_TO_WORKERS + source).stdout == "once in each\n"
