"""Replaying calls as CUDA graphs. Most of these need only sgemm, which the simulator can record."""

import gc
import os
import threading
import warnings
from functools import reduce
from types import SimpleNamespace

import numpy as np
import pytest
from support import cuda, import_theano, in_fork, on_thread
from support.backends import CPU, OPENCL, hammer, start
from support.placement import floats

from threadctx import ForkError, devices, gpu_context
from threadctx._driver import graphs
from threadctx._libraries.theano.pool import recordable, replica_contexts
from threadctx._libraries.theano.pool.cells import FixedState
from threadctx._serving.replay import cache
from threadctx.integrations.theano import FunctionPool
from threadctx.testing import inject_error

pytestmark = pytest.mark.theano


@pytest.fixture
def theano():
    return import_theano("device=cuda0")


@pytest.fixture
def product(theano):
    x, weights = theano.tensor.fmatrix("x"), theano.shared(floats(4, 4))
    function = theano.function([x], x.dot(weights).dot(weights))
    function.weights = weights
    return function


def agree(pool, function, *arguments):
    for args in arguments:
        np.testing.assert_equal(pool(*args), function(*args))


def reasons(pool):
    return " ".join(pool.stats()["not_replayed_because"])


def rows(count, times=6):
    return [(floats(count, 4, seed=seed),) for seed in range(times)]


@pytest.mark.any_gpu
def test_repeated_calls_are_replayed_and_results_do_not_alias(product):
    pool = FunctionPool(product, 1, replay=True)
    answers = [pool(*args) for args in rows(2, 10)]
    np.testing.assert_equal(answers, [product(*args) for args in rows(2, 10)])
    stats = pool.stats()
    assert (stats["calls"], stats["replayed"], sum(stats["not_replayed_because"].values())) == (
        10,
        7,
        3,
    )
    x = floats(4, 4)
    agree(pool, product, (x[::2],), (x.T[:2],), ([[1, 2, 3, 4]] * 2,), (np.ones((2, 4), "int8"),))
    assert pool.stats()["replayed"] == 11
    np.testing.assert_equal(pool(x=x), product(x))
    for bad in ((x[:2].astype("float64") / 3,), (x[:2, :3],), (x[:2], 1), (), ("text",)):
        for _ in range(4):
            with pytest.raises(Exception) as theanos:
                product(*bad)
            with pytest.raises(theanos.type):
                pool(*bad)
    assert isinstance(in_fork(lambda: pool(x[:2])), ForkError)


@pytest.mark.any_gpu
def test_each_form_of_result(theano):
    x, y, weights = theano.tensor.fmatrix(), theano.tensor.fmatrix(), theano.shared(floats(4, 4))
    first, second = x.dot(weights), y.dot(floats(4, 4, seed=3))
    for outputs in ([first], {"b": first, "a": second, "rows": x.shape[0]}, [first.T, first], None):
        function = theano.function([x, y], outputs, on_unused_input="ignore")
        pool = FunctionPool([function, theano.function([x], first)], 1, replay=True)
        agree(pool[0], function, *((a, a[:1] + 1) for (a,) in rows(2)))
        assert pool.stats()["replayed"] == 3, pool.stats()
    agree(pool[1], theano.function([x], first), *rows(0))


@pytest.mark.any_gpus
@pytest.mark.parametrize("devices", [None, "all"])
def test_new_weights_are_seen_at_once(product, devices):
    pool = FunctionPool(product, 3, devices=devices, replay=True)
    weights = product.weights
    for seed, change in enumerate(
        [
            weights.set_value,
            lambda value: weights.set_value(weights.type.filter(value), borrow=True),
            lambda value: setattr(weights.container, "value", value),
        ]
    ):
        agree(pool, product, *rows(2, 60))
        replayed = pool.stats()["replayed"]
        agree(pool, product, *rows(2, 3))
        assert pool.stats()["replayed"] == replayed + 3
        with pool.updating():
            change(floats(4, 4, seed=seed + 1))
    agree(pool, product, *rows(2))


@pytest.mark.any_gpu
def test_sessions_keep_their_state(theano):
    x, state = theano.tensor.fmatrix(), theano.shared(floats(4, 4) / 2)
    other = theano.shared(floats(4, 4, seed=9) / 2)
    functions = [
        theano.function([x], updates=[(state, other.dot(x)), (other, state.dot(x))]),
        theano.function([x], x.dot(state)),
        theano.function([x], x.dot(other).argsort()),  # which cannot be replayed
    ]
    answers = {}
    for replay in (False, True):
        pool, seen = FunctionPool(functions, 1, replay=replay), answers.setdefault(replay, [])
        for _ in range(2):
            with pool.session() as one, pool.session() as another:
                for turn, (matrix,) in enumerate(rows(4, 24)):
                    step, read, rank = one if turn % 5 < 3 else another
                    step(matrix / 2)
                    seen += [read(matrix), turn % 4 or rank(matrix), turn % 7 or pool[1](matrix)]
    np.testing.assert_equal(answers[True], answers[False])
    assert pool.stats()["replayed"] > 90


@pytest.mark.any_gpu
def test_each_session_starts_from_the_real_state_as_it_is_then(theano, monkeypatch):
    refills, refill = [], FixedState.refill
    monkeypatch.setattr(FixedState, "refill", lambda *args: refill(*args) and not refills.append(1))
    x, state = theano.tensor.fmatrix(), theano.shared(floats(4, 4) / 2)
    step = theano.function([x], x.dot(state), updates=[(state, state.dot(x))])
    pool, matrix = FunctionPool(step, 1, replay=True), floats(4, 4, seed=1) / 2
    changes = {
        12: lambda: pool(matrix),
        24: lambda: state.set_value(floats(4, 4, seed=2)),
        48: lambda: state.get_value(borrow=True, return_internal_type=True).write(matrix),
        52: lambda: state.set_value(floats(4, 4, seed=3)),
    }
    for turn in range(56):
        changes.get(turn, int)()
        with pool.session() as one, pool.session() as another:
            start = state.get_value()
            for call in (another, one):
                np.testing.assert_allclose(call(matrix), matrix @ start, rtol=1e-5)
                np.testing.assert_allclose(call(matrix), matrix @ start @ matrix, rtol=1e-5)
        np.testing.assert_array_equal(state.get_value(), start)
    assert len(refills) > 56


@pytest.mark.real_gpu
def test_calls_that_return_early_keep_their_own_arguments(theano):
    x, total = theano.tensor.fmatrix(), theano.shared(np.eye(4, dtype="float32"))
    large = theano.shared(np.eye(4096, dtype="float32"))
    functions = [
        theano.function([], updates=[(large, large.dot(large))]),  # holds the stream up
        theano.function([x], updates=[(total, total + x)]),
        theano.function([], total.transfer("cpu")),
    ]
    pool, expected = FunctionPool(functions, 1, replay=True), np.eye(4, dtype="float32")
    with pool.session() as (dawdle, add, read):
        for _ in range(10):
            dawdle()
            for (matrix,) in rows(4):
                add(matrix)
                expected += matrix
            np.testing.assert_array_equal(read(), expected)
    assert pool.stats()["replayed"] == 7 + 57 + 7


@pytest.mark.any_gpu
def test_what_the_host_contributes_is_in_the_key(theano):
    from theano.ifelse import ifelse

    tt, weights, count = theano.tensor, theano.shared(floats(4, 4)), theano.shared(1)
    x, choice, scale = tt.fmatrix(), tt.bscalar(), tt.fscalar()
    once = weights[:count].dot(x)
    function = theano.function(
        [x, choice, scale], [ifelse(choice, once.dot(weights), once), scale * 2]
    )
    pool = FunctionPool(function, 1, replay=True)
    for _ in range(2):
        for rows_kept, choice, scale in (
            (1, 0, 1.0),
            (1, 1, 1.0),
            (2, 1, 1.0),
            (2, 1, 0.0),
            (2, 1, -0.0),
        ):
            count.set_value(rows_kept)
            agree(pool, function, *((x, choice, scale) for (x,) in rows(4)))
    assert pool.stats()["replayed"] == 45, pool.stats()


def foolers(theano):
    """Graphs in which a recording would bake in something that changes."""
    from theano.ifelse import ifelse

    tt, weights, x = theano.tensor, theano.shared(floats(4, 4)), theano.tensor.fmatrix()
    y, calls, tally = x.dot(weights), iter(range(1000)), theano.shared(np.float32(0))
    ticking = theano.compile.ops.as_op([tt.lscalar], [tt.fmatrix])(
        lambda _: floats(4, 4, seed=next(calls) // 2)
    )
    number = (y[0, 0] * 100).astype("int64") % 3
    again = lambda rows: rows.dot(weights)  # noqa: E731
    big = tt.fmatrix()
    big.tag.target = "cpu"
    yield "FromFunctionOp", theano.function([x], y.dot(ticking(x.shape[0])))
    yield "with a result of the GPU", theano.function([x], ifelse(number, y, again(y)))
    yield "with a result of the GPU", theano.function([x], y[: number + 1])
    yield "with a result of the GPU", theano.function([x], y[(y > 1).nonzero()])
    yield (
        "with a result of the GPU",
        theano.function([x], theano.scan(again, [], y, n_steps=number + 1)[0]),
    )
    until = lambda rows: (again(rows), theano.scan_module.until(rows.sum() > 40))  # noqa: E731
    yield (
        "with a result of the GPU",
        theano.function([x], theano.scan(until, [], y, n_steps=9)[0]),
    )
    yield "on the host", theano.function([x], y, updates={tally: tally + 1})
    yield "an array on the host", theano.function([x], y.transfer(None))
    yield "values in an array", theano.function([big], tt.sort(big).dot(weights))


@pytest.mark.any_gpu
def test_graphs_that_would_fool_a_recording_run_the_ordinary_way(theano, real):
    if not real:  # the simulator can run no kernel, so only the verdicts are checked there
        theano.config.mode = theano.Mode("py", "fast_run")
    for reason, function in foolers(theano):
        pool = FunctionPool(function, 1, replay=True)
        with pool.session() as call:
            for (x,) in rows(32, 8):
                try:
                    answer = call(x)
                except Exception:
                    assert not real
                else:
                    np.testing.assert_array_equal(answer, function(x))
        assert pool.stats()["replayed"] == 0, reason
        assert reason in reasons(pool)


@pytest.mark.any_gpu
def test_a_recording_is_checked_before_it_is_trusted(theano, monkeypatch):
    x, weights = theano.tensor.fmatrix(), theano.shared(floats(4, 4))
    monkeypatch.setattr("threadctx._libraries.theano.pool.recordable.skip_reason", lambda _: None)
    monkeypatch.setattr(
        "threadctx._libraries.theano.pool.recordable.is_only_uploaded", lambda _: True
    )
    x.tag.target = "cpu"
    for output, reason in [
        (theano.tensor.sort(x).dot(weights), "gave another answer"),
        (theano.tensor.sort(x.dot(weights)), "in the middle of the call"),
    ]:
        function = theano.function([x], output)
        pool = FunctionPool(function, 1, replay=True)
        agree(pool, function, *rows(2, 8))
        assert (pool.stats()["replayed"], reason in reasons(pool)) == (0, True)


@pytest.mark.simulated_gpus(1)
def test_recordings_are_bounded_and_do_not_thrash(product):
    def recorded():
        return pool.stats()["not_replayed_because"].get("it was being recorded", 0)

    pool = FunctionPool(product, 1, replay=True)
    agree(pool, product, *(rows(count, 1)[0] for count in range(20, 420)))
    assert recorded() == 0
    for _ in range(2):
        agree(pool, product, *(x for count in range(420, 480) for x in rows(count, 3)))
    assert (recorded(), pool.stats()["replayed"]) == (60, 180)

    eight = 8.5 * (64 << 10) + 8 * 4 * graphs.BYTES_PER_NODE  # a pinned slab and 4 nodes each
    cache.SHARE_OF_MEMORY = eight / devices()[0].total_memory
    pool = FunctionPool(product, 1, replay=True)
    for count in range(1, 10):
        agree(pool, product, *rows(count, 3), *rows(1, 1))
    for count, is_kept in ((1, True), (3, True), (9, True), (2, False)):  # the least recently used
        before = pool.stats()["replayed"]
        agree(pool, product, *rows(count, 1))
        assert pool.stats()["replayed"] == before + is_kept
    for _ in range(300):
        agree(pool, product, *(rows(count, 1)[0] for count in range(1, 20)))
    assert recorded() < 30


@pytest.mark.simulated_gpus(1)
def test_a_failure_while_recording_falls_back(product):
    for call in (
        *("cuMemAllocHost", "cuStreamBeginCapture", "cuStreamEndCapture"),
        *("cuGraphInstantiateWithFlags", "cuGraphLaunch"),
    ):
        pool = FunctionPool(product, 1, replay=True)
        with inject_error(call, 2) as fault:
            agree(pool, product, *rows(2))
        assert (fault.raised, pool.stats()["replayed"]) == (1, 0)
        assert "recording it failed" in reasons(pool)
        agree(pool, product, *rows(2, 300))  # it is tried again later
        assert pool.stats()["replayed"] > 0


@pytest.mark.simulated_gpus(1)
def test_running_out_of_gpu_memory_while_recording_falls_back(theano):
    # An ordinary call fits the last product in the memory of the first; a recording keeps both.
    x, shapes = theano.tensor.fmatrix(), [(4, 1 << 20), (1 << 20, 4), (4, 3 << 17)]
    function = theano.function(
        [x], reduce(theano.dot, [theano.shared(floats(*s)) for s in shapes], x)
    )
    pool = FunctionPool(function, 1, replay=True)
    agree(pool, function, *rows(4, 2))
    with inject_error("cuMemAlloc", 2, times=99):
        agree(pool, function, *rows(4, 3))
    assert "recording it failed" in reasons(pool)
    agree(pool, function, *rows(3, 4))
    assert pool.stats()["replayed"] == 1
    with inject_error("cuMemAlloc", 2, times=99):  # and an ordinary call gets a recording's memory
        agree(pool, function, *rows(4, 1))


@pytest.mark.simulated_gpus(1)
def test_everything_is_freed_with_the_pool(product):
    def free_memory():
        gc.collect(), gc.collect()  # the first frees the pool, and the second its contexts
        return gpu_context(0)(cuda.free_memory)()

    product(floats(1, 4))
    before = free_memory()
    pool = FunctionPool(product, 4, replay=True)
    hammer(lambda number, pool=pool: agree(pool, product, *rows(number % 3 + 1, 1)), calls=40)
    assert (pool.stats()["replayed"] > 0, free_memory() < before) == (True, True)
    del pool
    assert free_memory() == before


@pytest.mark.real_gpu
def test_a_bad_index_raises_and_leaves_the_state(theano):
    table, total = theano.shared(floats(5, 4)), theano.shared(floats(2, 4))
    index = theano.tensor.lvector()
    step = theano.function(
        [index], (total * 1).transfer("cpu"), updates={total: total + table[index]}
    )
    pool, expected = FunctionPool(step, 1, replay=True), floats(2, 4)
    with pool.session() as add:
        for turn in range(10):
            np.testing.assert_array_equal(add(np.array([turn % 5, -1])), expected)
            expected = expected + floats(5, 4)[[turn % 5, -1]]
            if turn > 4:
                with pytest.raises(IndexError):
                    add(np.array([0, 5]))
    assert pool.stats()["replayed"] == 7


@pytest.mark.real_gpu
def test_random_streams_advance_as_they_would_have(theano, monkeypatch):
    from theano.sandbox.rng_mrg import MRG_RandomStreams

    function = theano.function([], MRG_RandomStreams(1).uniform((100,)).transfer("cpu"))
    monkeypatch.setattr(
        "threadctx._libraries.theano.pool.random_state.independent_state",
        lambda state, number: np.asarray(state),
    )
    pool = FunctionPool(function, 1, replay=True)
    agree(pool, function, *[()] * 10)
    assert pool.stats()["replayed"] == 7


@pytest.mark.real_gpu
def test_recording_does_not_disturb_other_threads(product):
    stop, failures, turns = threading.Event(), [], []

    @gpu_context(0)
    def use_the_default_stream():
        while not stop.is_set():
            address = cuda.c_void_p(cuda.alloc())
            codes = (
                cuda.call("cuMemsetD8_v2", address, 0, cuda.c_size_t(64)),
                cuda.call("cuStreamSynchronize", None),
                cuda.call("cuMemFree_v2", address),
            )
            failures.extend(filter(None, codes))
            turns.append(product(floats(2, 4)).shape)

    other = threading.Thread(target=use_the_default_stream)
    other.start()
    try:
        for _ in range(10):
            pool = FunctionPool(product, 1, replay=True)
            for count in range(1, 9):
                agree(pool, product, *rows(count, 4))
            assert pool.stats()["replayed"] == 8, pool.stats()
    finally:
        stop.set()
        other.join()
    assert (failures, len(turns) > 80) == ([], True)


@pytest.mark.parametrize("backend", [CPU, OPENCL])
def test_elsewhere_the_option_is_harmless(backend):
    theano = start(backend)
    x = theano.tensor.fvector()
    function = theano.function([x], x * theano.shared(floats(4)))
    pool = FunctionPool(function, 2, replay=True)
    agree(pool, function, *[(floats(4),)] * 5)
    why = {"it does not run on one CUDA GPU": 5}
    assert pool.stats().items() >= {"calls": 5, "replayed": 0}.items()
    assert pool.stats()["not_replayed_because"] == why


@pytest.mark.simulated_gpus(1)
def test_more_than_eight_streams_get_one_warning(product):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        FunctionPool(product, 9, replay=True)
        del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
        FunctionPool(product, 8, replay=True), FunctionPool(product, 9)
        assert caught == []
        FunctionPool(product, 9, replay=True), FunctionPool(product, 9, private_streams=True)
    assert ["CUDA_DEVICE_MAX_CONNECTIONS=32" in str(each.message) for each in caught] == [True]
    assert caught[0].filename == __file__


@pytest.mark.any_gpu
def test_a_dropped_pool_frees_its_contexts_at_once(product):
    def contexts():
        return sum(type(each).__name__ == "GpuContext" for each in gc.get_objects())

    gc.collect(), gc.disable()
    before = contexts()
    for _ in range(3):
        pool = FunctionPool(product, 2, replay=True)
        agree(pool, product, *rows(1, 5))
        assert contexts() == before + 2
        del pool
        assert contexts() == before


@pytest.mark.real_gpu
def test_another_thread_may_synchronize_while_a_copy_records(product):
    def synchronize_and_call(function, *args, **kwargs):
        waits.append(on_thread(gpu_context(0)(cuda.call), "cuCtxSynchronize"))
        return call(function, *args, **kwargs)

    pool, waits = FunctionPool(product, 1, replay=True), []
    own = pool._scheduler.slots[0].replica.contexts
    call, own.call = own.call, synchronize_and_call
    agree(pool, product, *rows(1, 5))
    assert (waits, pool.stats()["replayed"]) == ([0] * 4, 2)


@pytest.mark.simulated_gpus(1)
def test_block_sparse_ops_are_not_recorded(theano):
    from theano.gpuarray.blocksparse import gpu_sparse_block_gemv

    h, indexes = theano.tensor.ftensor3(), theano.tensor.lmatrix()
    y = gpu_sparse_block_gemv(h, theano.shared(floats(2, 2, 3, 3)), h, indexes, indexes)
    function = theano.function([h, indexes], y.transfer("cpu"))
    assert (
        recordable.skip_reason(function) == "GpuSparseBlockGemv is not known to be safe to record"
    )


@pytest.mark.real_gpu
@pytest.mark.parametrize("options", [{}, {"private_streams": True}, {"replay": True}])
def test_a_write_on_the_default_stream_inside_updating_is_seen(theano, product, options):
    import ctypes

    import pygpu

    def fill(array, value):
        bits = ctypes.c_uint(int(np.float32(value).view("uint32")))
        place, count = ctypes.c_uint64(array.gpudata), ctypes.c_size_t(array.size)
        assert cuda.call("cuMemsetD32Async", place, bits, count, None) == 0

    pool, eye = FunctionPool(product, 1, **options), np.eye(4, dtype="float32")
    weights = product.weights.get_value(borrow=True, return_internal_type=True)
    ballast = pygpu.empty((1 << 28,), "float32", context=weights.context)
    for value in range(1, 9):
        with pool.updating(), gpu_context(0):
            for _ in range(100):
                fill(ballast, 0)
            fill(weights, value)
            assert value % 2 or pool(eye)[0, 0] == 4 * value**2
        assert pool(eye)[0, 0] == 4 * value**2


@pytest.mark.simulated_gpus(1)
def test_updating_waits_for_the_default_stream(theano, product, monkeypatch):

    pool, waits = FunctionPool(product, 1, replay=True), []
    default = SimpleNamespace(synchronize=lambda: waits.append(0))
    monkeypatch.setattr(replica_contexts, "DEFAULT_STREAM", default)
    pool(floats(1, 4))
    with pool.updating():
        pool(floats(1, 4))
        assert waits == [0]
    pool(floats(1, 4))
    assert waits == [0, 0]
