"""Pools over several GPUs. These graphs need only sgemm, which the simulator has."""

import gc
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
from support import cuda, import_theano, wait_until
from support.backends import hammer
from support.faults import break_gpus, mend_gpus
from support.placement import floats, gpu_of

from threadctx import DeviceError, ThreadCtxError, gpu_context
from threadctx.integrations.keras import ModelPool
from threadctx.integrations.theano import FunctionPool, use
from threadctx.testing import inject_error

pytestmark = pytest.mark.theano
both_ways = pytest.mark.parametrize("private_streams", [False, True])


def spy(theano, array, action=int):
    """The GPU that holds `array` during a call, as an output."""

    class Owner(theano.Op):
        def make_node(self, x):
            name = theano.gpuarray.basic_ops.infer_context_name(x)
            x = theano.gpuarray.as_gpuarray_variable(x, name)
            return theano.Apply(self, [x], [theano.tensor.lvector()])

        def perform(self, node, inputs, outputs):
            action()
            outputs[0][0] = np.array([cuda.device_of(inputs[0].gpudata), inputs[0].gpudata])

    return Owner()(array)


def free_memory():
    gc.collect()
    return [gpu_context(gpu)(cuda.free_memory)() for gpu in range(3)]


@pytest.mark.any_gpus
@both_ways
def test_copies_are_spread_over_one_set_of_weights_each(private_streams):
    theano = import_theano("device=cuda1")
    weights, x = theano.shared(floats(4, 4)), theano.tensor.fmatrix()
    together = threading.Barrier(6, timeout=60)
    product = x.dot(weights).dot(floats(4, 4, seed=1))
    outputs = [product, spy(theano, weights, together.wait), spy(theano, product)]
    function = theano.function([x], outputs)
    pool = FunctionPool(function, 6, devices="all", private_streams=private_streams)
    with ThreadPoolExecutor(6) as threads:
        answers = list(threads.map(pool, [floats(2, 4)] * 6))
    for answer, (gpu, _), (products_gpu, _) in answers:
        np.testing.assert_allclose(answer, floats(2, 4) @ floats(4, 4) @ floats(4, 4, seed=1), 1e-5)
        assert products_gpu == gpu
    places = Counter(tuple(place) for _, place, _ in answers)
    assert sorted((gpu, copies) for (gpu, _), copies in places.items()) == [(0, 2), (1, 2), (2, 2)]


@pytest.mark.any_gpus
@pytest.mark.only_gpus(1, 2)
def test_a_call_takes_the_least_busy_gpu():
    theano = import_theano("device=cuda1")
    entered, finish = threading.Event(), threading.Event()
    first_waits = lambda: entered.is_set() or (entered.set(), finish.wait(60))  # noqa: E731
    function = theano.function([], spy(theano, theano.shared(floats(4)), first_waits))
    pool = FunctionPool(function, 6, devices="cuda1, cuda2")
    with ThreadPoolExecutor(1) as thread:
        slow = thread.submit(pool)
        entered.wait(60)
        others = {pool()[0] for _ in range(6)}
        finish.set()
        assert others == {1, 2} - {slow.result()[0]}
    assert {pool()[0] for _ in range(2)} == {1, 2}
    with pytest.raises(DeviceError, match="no GPU number 7"):
        FunctionPool(function, 1, devices=[1, 7])
    with pytest.raises(ThreadCtxError, match="Leave 'cpu' out"):
        FunctionPool(function, 2, devices=[1, "cpu"])


@pytest.mark.any_gpus
@both_ways
def test_every_way_of_changing_weights_reaches_every_gpu(private_streams):
    theano = import_theano("device=cuda0")
    weights, x = theano.shared(np.eye(2, dtype="float32")), theano.tensor.fmatrix()
    step = theano.function([x], updates={weights: x.dot(weights)})
    function = theano.function([x], x.dot(weights))
    pool = FunctionPool(function, 3, devices="all", private_streams=private_streams)

    def check():
        rows = floats(1, len(weights.get_value()))
        for _ in range(3):
            np.testing.assert_allclose(pool(rows), rows @ weights.get_value(), rtol=1e-5)

    for change in (
        lambda: weights.set_value(floats(2, 2)),  # in place
        lambda: weights.set_value(floats(3, 3)),
        lambda: weights.set_value(np.asfortranarray(floats(5, 5))),
        lambda: step(floats(5, 5)),
    ):
        change()
        check()
    with pool.updating():
        for seed in (1, 2):
            weights.container.value.write(floats(5, 5, seed=seed))
            check()
        weights.container.value.write(floats(5, 5, seed=3))
    check()


@pytest.mark.any_gpus
@both_ways
def test_no_call_sees_two_versions(private_streams):
    theano = import_theano("device=cuda0")
    first, second = (theano.shared(np.eye(64, dtype="float32")) for _ in range(2))
    x, versions = theano.tensor.fmatrix(), count(2)
    function = theano.function([x], [x.dot(first), x.dot(second), spy(theano, second)])
    pool = FunctionPool(function, 6, devices="all", private_streams=private_streams)
    ones, used = np.ones((1, 64), "float32"), set()

    def check(number):
        if number % 8 == 0:
            with pool.updating():
                version = next(versions)
                for weights in (first, second):
                    weights.set_value(version * np.eye(64, dtype="float32"))
        at_least = first.get_value()[0, 0] - 1
        *products, (gpu, _) = pool(ones)
        (version,) = np.unique(products)
        assert version >= at_least
        used.add(gpu)

    hammer(check, calls=200)
    assert used == {0, 1, 2}


@pytest.mark.real_gpus
@both_ways
def test_sessions_and_gpu_arrays_on_every_gpu(private_streams):
    theano = import_theano("device=cuda0")
    from support.graphs import query, query_functions

    weights, ones = theano.shared(floats(4, 8)), np.ones(4, "float32")
    functions, x = query_functions(weights), weights.type()
    functions.append(theano.function([x], (x * weights).transfer(None)))
    pool = FunctionPool(functions, 3, devices="all", private_streams=private_streams)
    pool[1](ones)
    real = float(functions[2]())

    def check(number):
        with pool.session() as lent:
            assert lent[2]() == pool[2]() == real
            assert query(lent[:3], ones * number) == pytest.approx(2 * number * real, rel=1e-3)
        square = pool[3](weights.container.value)
        assert cuda.device_of(square.gpudata) == 0
        np.testing.assert_array_equal(square, floats(4, 8) ** 2)

    hammer(check, calls=50)


@pytest.mark.simulated_gpus(3)
@both_ways
def test_a_gpu_that_lacks_the_memory_is_named_and_nothing_stays(private_streams):
    theano = import_theano("device=cuda0")
    weights = [theano.shared(floats(2048, 2048)) for _ in range(2)]
    function = theano.function([], weights[0].dot(weights[1]))
    before = free_memory()
    with inject_error("cuMemAlloc", 2, after=3):
        with pytest.raises(ThreadCtxError, match=r"cuda2 cannot hold.*OUT_OF_MEMORY") as held:
            FunctionPool(function, 3, devices="all", private_streams=private_streams)
    assert (free_memory(), held.type) == (before, ThreadCtxError)
    pool = FunctionPool(function, 6, devices="all", private_streams=private_streams)
    used = np.subtract(before, free_memory()) / (2 * 2048 * 2048 * 4)
    assert used.astype(int).tolist() == [0, 1, 1]
    del pool
    # Without private streams, Theano's own context on each GPU keeps one small block.
    assert max(np.subtract(before, free_memory())) <= (0 if private_streams else 4 << 20)


@pytest.mark.keras
@pytest.mark.real_gpus
@both_ways
@pytest.mark.parametrize("kind", ["dense", "lstm"])
def test_a_model_is_served_while_its_weights_are_replaced(kind, private_streams):
    use("cuda0")
    from support.models import build

    model, x, _ = gpu_context(1)(build)(kind)
    assert set(map(gpu_of, model.weights)) == {1}
    versions = [[each + shift for each in model.get_weights()] for shift in (0, 0.25)]
    serial = [
        (model.set_weights(weights), model.predict(x, 8).tobytes())[1] for weights in versions
    ]
    pool = ModelPool(model, 6, devices="all", private_streams=private_streams)
    seen = set()

    def check(number):
        if number % 8 == 0:
            model.set_weights(versions[number // 8 % 2])
        seen.add(pool.predict(x, 8).tobytes())

    hammer(check, calls=100)
    assert seen == set(serial)


@pytest.mark.simulated_gpus(3)
def test_every_way_to_change_weights_reaches_every_gpu():
    use("cuda0")
    theano, eye = import_theano(), np.eye(2, dtype="float32")
    x, weights, factor = theano.tensor.fmatrix(), theano.shared(eye), theano.shared(2 * eye)
    predict = theano.function([x], x.dot(weights))
    train = theano.function([], updates={weights: weights.dot(factor)})
    pool = FunctionPool(predict, 3, devices="all")
    for expected, change in {
        2: train.fn,
        9: lambda: predict.__setitem__(weights, 9 * eye),
        7: lambda: setattr(weights.container, "value", 7 * eye),
    }.items():
        change()
        assert [pool(eye)[0, 0] for _ in range(6)] == [expected] * 6


@pytest.mark.simulated_gpus(2)
def test_checking_modes_work_or_are_refused():
    use("cuda0")
    theano, eye, seen = import_theano(), np.eye(2, dtype="float32"), []
    from theano.compile.nanguardmode import NanGuardMode

    x = theano.tensor.fmatrix()
    y = x.dot(theano.shared(eye))
    guarded = theano.function([x], y, mode=NanGuardMode(True, True, False))
    for options in ({"devices": "all"}, {"private_streams": True}, {"replay": True}):
        with pytest.raises(ThreadCtxError, match="NanGuardMode"):
            FunctionPool(guarded, 2, **options)
    mode = theano.compile.MonitorMode(post_func=lambda *step: seen.append(step[1].op))
    pool = FunctionPool(theano.function([x], y, mode=mode), 1, replay=True)
    counts = [(pool(eye), len(seen))[1] for _ in range(6)]
    assert counts == [counts[0] * n for n in range(1, 7)] != [0] * 6


@pytest.mark.simulated_gpus(3)
@pytest.mark.parametrize("replay", [False, True])
def test_it_needs_no_size_and_takes_back_a_gpu_that_recovers(replay):
    theano = import_theano("device=cuda0")
    weights, x = theano.shared(floats(4, 4)), theano.tensor.fmatrix()
    break_gpus(2)
    pool = FunctionPool(theano.function([x], x.dot(weights)), devices="all", replay=replay)
    assert (len(pool._scheduler.slots), list(pool.stats()["devices"])) == (2 + 14 * replay, [0, 1])
    weights.set_value(floats(4, 4, seed=1))
    mend_gpus(2)
    wait_until(lambda: len(pool._scheduler.slots) == 3 + 21 * replay)
    for _ in range(15):
        np.testing.assert_allclose(pool(floats(1, 4)), floats(1, 4) @ floats(4, 4, seed=1), 1e-5)
    assert pool.stats()["devices"] == {0: 5, 1: 5, 2: 5}
