import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT, cuda, import_theano, in_fork, on_thread, python, wait_until
from support.backends import CALLS, CPU, CUDA, backends, hammer, start, stream_modes
from support.placement import floats
from support.served import together

from threadctx import ThreadCtxError, gpu_context
from threadctx.integrations.theano import FunctionPool, compile_lock

pytestmark = pytest.mark.theano


def graph(theano, kind):
    """A function of one 3x4 matrix, over a shared weight."""
    tt = theano.tensor
    x, weights = tt.fmatrix(), theano.shared(floats(4, 4))

    def recur(rows):
        step = lambda row, total: tt.tanh(row + (total[:, None] * weights).sum(0))  # noqa: E731
        return theano.scan(step, rows, tt.zeros_like(rows[0]))[0]

    if kind == "in place":
        h = tt.exp(x * weights[0])
        outputs = [tt.tanh(h) + x, h.sum()]
    elif kind == "scan":
        outputs = [recur(x)]
    elif kind == "nested scan":
        outputs = [theano.map(lambda row: recur(x[:2] * row)[-1], x[:2])[0]]
    elif kind == "scan gradient":
        outputs = theano.grad(recur(x).sum(), [x, weights])
    else:
        inner = tt.fmatrix()
        op = theano.OpFromGraph([inner], [tt.exp(inner) * weights[1]])
        outputs = [op(op(x) / 4)]
    return theano.function([x], [output.transfer("cpu") for output in outputs])


def check_against_serial(function):
    inputs = floats(16, 3, 4, seed=1)
    expected = [function(x) for x in inputs]

    def check(callable, number):
        answers = callable(inputs[number % 16])
        assert all(map(np.array_equal, answers, expected[number % 16]))

    return check


@backends
@pytest.mark.parametrize(
    "kind", ["in place", "scan", "nested scan", "scan gradient", "op from graph"]
)
def test_every_answer_equals_the_serial_one(backend, kind):
    function = graph(start(backend), kind)
    check = check_against_serial(function)
    for private_streams in stream_modes(backend):
        pool = FunctionPool(function, 4, private_streams=private_streams)
        hammer(lambda number, pool=pool: check(pool, number))


@pytest.mark.fresh_process
def test_without_threadctx_the_bare_function_goes_wrong_from_threads():
    function = graph(start("cpu"), "in place")
    check = check_against_serial(function)
    with pytest.raises((AssertionError, TypeError, ValueError)):
        for _ in range(500):  # on a busy machine, one round's threads may never overlap
            hammer(lambda number: check(function, number))


@backends
def test_argument_and_return_forms(backend):
    theano = start(backend)
    x, y = theano.tensor.fvector("x"), theano.tensor.fvector("index")
    inputs = [x, theano.In(y, value=floats(2))]
    for outputs in (x + y, [x + y], {"sum": x + y, "x": x}, None):
        function = theano.function(inputs, outputs, on_unused_input="ignore")
        for private_streams in stream_modes(backend):
            pool = FunctionPool(function, 1, private_streams=private_streams)
            for args, kwargs in [(([1, 2],), {"index": [3, 4]}), ((), {"x": [1, 2]})]:
                expected, answer = function(*args, **kwargs), pool(*args, **kwargs)
                assert type(answer) is type(expected)
                np.testing.assert_equal(answer, expected)
    pool = FunctionPool(theano.function([x, y], {"sum": x + y, "x": x}), 1)
    np.testing.assert_equal(pool([1], [2], output_subset=["sum"]), {"sum": [3]})


@backends
def test_a_call_that_raises_returns_its_copy(backend):
    theano = start(backend)
    x, weights = theano.tensor.fvector(), theano.shared(floats(4))
    function = theano.function([x], x * weights)
    for private_streams in stream_modes(backend):
        pool = FunctionPool(function, 1, private_streams=private_streams)
        for bad in ([floats(3)], [floats(2, 2)], []):
            with pytest.raises(Exception) as theanos:
                function(*bad)
            with pytest.raises(theanos.type) as ours:
                pool(*bad)
            assert str(ours.value).split("\n")[0] == str(theanos.value).split("\n")[0]
            np.testing.assert_array_equal(on_thread(pool, floats(4)), floats(4) ** 2)


@backends
def test_results_do_not_alias_and_weights_are_followed(backend):
    theano = start(backend)
    x, weights = theano.tensor.fvector(), theano.shared(np.ones(2, "float32"))
    outputs = [theano.Out(x * weights, borrow=True), theano.Out(weights, borrow=True)]
    function = theano.function(
        [x], outputs, mode=theano.Mode(theano.gof.vm.VM_Linker(allow_gc=False))
    )
    for private_streams in stream_modes(backend):
        pool = FunctionPool(function, 1, private_streams=private_streams)
        values = [[2, 2], [3, 3], [4, 4, 4]]  # in place on a GPU, and then a new buffer
        results = []
        for value in values:
            weights.set_value(np.array(value, "float32"))
            results.append(pool([5] * len(value)))
        assert [[np.asarray(output).tolist() for output in result] for result in results] == [
            [[5 * item for item in value], value] for value in values
        ]


@backends
def test_sessions_have_private_state(backend):
    theano = start(backend)
    from support.graphs import query, query_functions

    host_weights = floats(4, 8)
    functions = query_functions(theano.shared(host_weights), use_blas=backend != "opencl")
    score = functions[2]
    ones = np.ones(4, "float32")
    for private_streams in stream_modes(backend):
        pool = FunctionPool(functions, 4, private_streams=private_streams)
        pool[0]()
        pool[1](ones)  # a plain call changes the real state
        real = float(score())
        assert real == pool[-1]() == pytest.approx((ones @ host_weights).mean(), rel=1e-3)

        def check(number, pool=pool, real=real):
            with pool.session() as lent:
                assert lent[2]() == real
                assert query(lent, ones * number) == pytest.approx(2 * number * real, rel=1e-3)

        hammer(check, calls=200)
        assert score() == pool[2]() == real


@backends
def test_training_steps_run_alone_on_the_real_weights(backend):
    theano = start(backend)
    first, second = (theano.shared(np.zeros(4096, "float32")) for _ in range(2))
    train = FunctionPool(theano.function([], updates=[(w, w + 1) for w in (first, second)]), 2)
    read = theano.function([], [(first * 1).transfer("cpu"), (second * 1).transfer("cpu")])
    for private_streams in stream_modes(backend):
        reader = FunctionPool(read, 4, private_streams=private_streams)
        before = first.get_value()[0]

        def check(number, reader=reader):
            if number % 4 == 0:
                train()
            elif number % 4 == 1:
                with reader.updating():
                    for weights in (first, second):
                        weights.set_value(weights.get_value() + 1)
                    assert len(np.unique(reader())) == 1
            else:
                assert len(np.unique(reader())) == 1

        hammer(check, calls=200)
        assert np.unique(reader()).tolist() == [before + 8 * min(200, CALLS) / 2]


@backends
@pytest.mark.parametrize("generator", ["mrg", "numpy"])
def test_random_streams_are_independent(backend, generator):
    theano = start(backend)
    from theano.sandbox.rng_mrg import MRG_RandomStreams
    from theano.tensor.shared_randomstreams import RandomStreams

    streams = (MRG_RandomStreams if generator == "mrg" else RandomStreams)(1)
    function = theano.function([], streams.uniform((1000,)).transfer("cpu"))
    for private_streams in stream_modes(backend):
        pool = FunctionPool(function, 2, private_streams=private_streams)
        draws = [function(), pool(), pool()]
        for _ in range(2):
            with pool.session() as first, pool.session() as second:
                draws += [first(), second()]
        assert abs(np.corrcoef(draws) - np.eye(7)).max() < 0.15
        assert abs(np.mean(draws, axis=1) - 0.5).max() < 0.05


@pytest.mark.fresh_process
def test_misuse_is_explained():
    theano = start("cpu")
    x = theano.tensor.fscalar()
    function = theano.function([x], x + 1)
    for arguments, error in [
        ((print, 1), TypeError),
        (([], 1), TypeError),
        ((function, 0), ValueError),
    ]:
        with pytest.raises(error):
            FunctionPool(*arguments)
    with pytest.raises(TypeError, match=r"pool\[i\]"):
        FunctionPool([function], 1)(1)
    pool = FunctionPool(function, 1)
    with pool.session() as lent:
        assert pool(1) == 2
        with pool.updating():
            assert lent(1) == 2
    with pytest.raises(ThreadCtxError, match="has ended"):
        lent(1)
    with pool.updating(), pool.session() as lent:
        assert lent(1) == 2
    with pytest.raises(ThreadCtxError, match=r"use\('cuda0'\)"):
        FunctionPool(function, 1, devices=[0])
    assert FunctionPool(function, 1, devices="cpu")(1) == 2

    class Hoarder(theano.compile.ops.ViewOp):
        functions = None

    hoarder = Hoarder()
    hoarder.functions = [function]
    for unsafe in (
        theano.function([x], x + 1, mode="DebugMode"),
        theano.function([x], hoarder(x), mode=theano.Mode("py", None)),
    ):
        with pytest.raises(ThreadCtxError, match="cannot be copied safely"):
            FunctionPool(unsafe, 1)


@pytest.mark.fresh_process
def test_a_write_waits_for_an_inner_function_that_alone_reads_the_variable():
    theano = start("cpu")
    vector, weights = theano.tensor.dvector, theano.shared(np.ones(2))
    writer = threading.Thread(target=weights.set_value, args=(np.zeros(2),))

    @theano.compile.ops.as_op([vector], [vector])
    def pause(values):
        writer.start()
        writer.join(0.2)
        return values.copy()

    class Outer(theano.Op):
        itypes = otypes = (vector,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = self.inner(*inputs)

    x, op = vector(), Outer()
    op.inner = theano.function([x], pause(x * weights) * weights)
    with FunctionPool(theano.function([x], op(x)), 1) as pool:
        assert pool(np.ones(2)).tolist() == [1, 1]


@pytest.mark.fresh_process
def test_a_fork_inherits_no_held_turn():
    theano = start("cpu")
    x = theano.tensor.fscalar()
    pool = FunctionPool(theano.function([x], x + 1), 1)
    with ThreadPoolExecutor(1) as other_thread:
        blocks = [pool.session(), pool.updating()]
        for block in blocks:
            other_thread.submit(block.__enter__).result()
        assert in_fork(lambda: float(pool(1))) == 2
        for block in blocks[::-1]:
            other_thread.submit(block.__exit__, None, None, None).result()


@pytest.mark.fresh_process
def test_compiling_from_threads_under_the_lock():
    theano = start("cpu")
    settings = theano.config.compute_test_value, theano.config.traceback.limit

    def check(number):
        with compile_lock:
            x = theano.tensor.fscalar()
            function = theano.function([x], x + np.float32(1))
        assert FunctionPool(function, 2)(number) == number + 1

    hammer(check, calls=10)
    assert (theano.config.compute_test_value, theano.config.traceback.limit) == settings


@pytest.mark.simulated_gpus(2)
def test_private_contexts_read_the_weights_in_place():
    theano = import_theano("device=cuda1")
    import pygpu
    from support.graphs import WhereDirect

    weights, x = theano.shared(floats(512, 512)), theano.gpuarray.GpuArrayType("float32", [0, 0])()
    function = theano.function([x], theano.dot(x, weights).transfer(None))
    real = weights.type.context
    with gpu_context(1):
        weights.set_value(floats(2048, 2048))
        free = cuda.free_memory()
        pool = FunctionPool(function, 3, private_streams=True)
        assert free - cuda.free_memory() < 2048 * 2048 * 4
    weights.set_value(floats(2, 2))
    product = on_thread(pool, pygpu.array(floats(2, 2), context=real))
    np.testing.assert_allclose(product, floats(2, 2) @ floats(2, 2), rtol=1e-5)
    scalar = theano.shared(np.array(7, "float32"), target=None)
    assert FunctionPool(theano.function([], scalar.transfer("cpu")), 1, private_streams=True)() == 7
    assert (product.context, weights.type.context, cuda.has_primary(0)) == (real, real, False)
    with pytest.raises(
        ThreadCtxError, match="private_streams cannot serve a graph with WhereDirect"
    ):
        FunctionPool(theano.function([], WhereDirect()(weights)), 1, private_streams=True)
    tied = FunctionPool(theano.function([], WhereDirect()(weights)), 1, replay=True)
    assert (tied(), tied.stats()["replayed"]) == (1, 0)


@pytest.mark.real_gpu
def test_a_private_stream_waits_for_an_update_queued_while_idle():
    theano = start("cuda")
    weights = theano.shared(np.zeros((2048, 2048), "float32"))
    heavy = theano.shared(np.ones((8192, 8192), "float32"))
    slow_one = theano.dot(heavy, heavy)[:2048, :2048] / 8192
    train = theano.function([], updates={weights: weights + slow_one})
    pool = FunctionPool(theano.function([], weights[-1].max()), 1, private_streams=True)
    assert pool() == 0
    for step in range(1, 6):
        train()  # returns before the GPU has finished
        assert pool() == step


@pytest.mark.real_gpu
def test_a_result_left_on_the_gpu_is_complete():
    theano = start("cuda")
    x, heavy = theano.tensor.fscalar(), theano.shared(np.ones((8192, 8192), "float32"))
    # The whole product: Theano would move a slice of it inside, and leave nothing slow.
    slow = theano.dot(heavy * x, heavy).transfer(None)
    pool = FunctionPool(theano.function([x], slow), 1, private_streams=True)
    for n in range(1, 6):
        assert (np.asarray(pool(n)) == n * 8192).all()


@pytest.mark.real_gpu
def test_a_graph_over_two_contexts():
    theano = import_theano("contexts=a->cuda0;b->cuda")
    x = theano.tensor.fvector()
    first, second = (theano.shared(floats(4, seed=n), target=name) for n, name in enumerate("ab"))
    total = (x.transfer("a") * first).transfer("b") + second
    function = theano.function([x], total.transfer("cpu"))
    for private_streams in (False, True):
        pool = FunctionPool(function, 4, private_streams=private_streams)

        def check(number, pool=pool):
            expected = number * floats(4) + floats(4, seed=1)
            np.testing.assert_allclose(pool(np.full(4, number, "float32")), expected, rtol=1e-5)

        hammer(check, calls=200)


@pytest.mark.parametrize("backend", [CPU, CUDA])
def test_the_stateful_example(backend):
    assert "32 scores match" in python(ROOT / "examples" / "stateful_pool.py", backend).stdout


@pytest.mark.simulated_gpus(1)
def test_the_compile_lock_lets_an_unbound_thread_make_kernels():
    theano = import_theano("device=cuda0")
    from pygpu.gpuarray import GpuKernel

    def make_kernel():
        return GpuKernel("void k() {}", "k", [], context=theano.gpuarray.get_context(None))

    def with_the_lock():
        with compile_lock:
            return make_kernel()

    make_kernel(), make_kernel()
    with pytest.raises(Exception, match="INVALID_CONTEXT"):
        on_thread(make_kernel)
    assert on_thread(with_the_lock).numargs == 0


@pytest.mark.fresh_process
def test_batching_is_refused_where_rows_are_not_independent():
    theano = start("cpu")
    x, total = theano.tensor.fmatrix(), theano.shared(np.float32(0))
    for reason, function in {
        "updates variables": theano.function([x], x, updates=[(total, total + 1)]),
        "a row for each input": theano.function([x], x.sum()),
    }.items():
        with pytest.raises(ThreadCtxError, match=reason):
            FunctionPool(function, 1, max_batch_size=4)
    for reason, output in {"Sum works across rows": x - x.mean(0), "a row for each": x.T}.items():
        pool = FunctionPool(function := theano.function([x], output), 1, max_batch_size=4)
        for xs in ([floats(1, 5)] * 3, list(floats(3, 1, 5))):
            for future, each in zip(together(pool, xs), xs):
                np.testing.assert_allclose(future.result(), function(each), atol=1e-6)
        assert reason in str(pool.stats()["not_batched_because"])


@pytest.mark.fresh_process
def test_an_update_may_call_a_pool_whose_callers_are_all_waiting():
    theano = start("cpu")
    x, scale = theano.tensor.fmatrix(), theano.shared(np.float32(1))
    pool = FunctionPool(theano.function([x], x * scale), 1, max_batch_size=4)
    with ThreadPoolExecutor() as threads, pool.updating():
        waiting = [threads.submit(contextvars.Context().run, pool, [[1]]) for _ in range(3)]
        wait_until(lambda: pool.stats()["waiting"] == 2)
        scale.set_value(np.float32(2))
        assert (pool([[1]]), pool.submit([[2]]).result(60)) == (2, 4)
    assert [future.result(60) for future in waiting] == [2] * 3


@backends
@pytest.mark.parametrize("generator", ["mrg", "numpy"])
def test_seeds_mean_what_they_do_in_the_function(backend, generator):
    theano = start(backend)
    from theano.sandbox.rng_mrg import MRG_RandomStreams
    from theano.tensor.shared_randomstreams import RandomStreams

    streams = [(MRG_RandomStreams if generator == "mrg" else RandomStreams)(3) for _ in range(2)]
    function = theano.function([], [each.uniform((1000,)).transfer("cpu") for each in streams])
    pool = FunctionPool(function, 1, replay=backend == "cuda")
    np.testing.assert_equal(*pool())
    runs = []
    for seed in (7, 7, 8):
        streams[0].seed(seed)
        runs.append([pool()[0] for _ in range(5)])
    np.testing.assert_equal(runs[0], runs[1])
    assert len({draw.tobytes() for draw in runs[1] + runs[2]}) == 10
