"""Keras models under replay, and the direct path of `predict`."""

import os

import numpy as np
import pytest
from support import import_theano
from support.backends import CALLS, THREADS, hammer
from support.models import from_numpy, served
from support.placement import floats
from support.served import held

from threadctx._libraries.keras.blame import with_layers
from threadctx._libraries.theano.pool import recordable
from threadctx.integrations.keras import ModelPool
from threadctx.integrations.theano import use

pytestmark = pytest.mark.keras
KINDS = ["dense", "convolutional", "lstm", "gru", "two inputs and outputs"]


def as_bytes(answer):
    return b"".join(each.tobytes() for each in (answer if isinstance(answer, list) else [answer]))


@pytest.mark.real_gpu
@pytest.mark.parametrize("kind", [*KINDS, "convolutional with cuDNN", "lstm with cuDNN"])
def test_every_answer_is_the_ordinary_one(kind):
    kind, with_cudnn, _ = kind.partition(" with cuDNN")
    os.environ["THEANO_FLAGS"] += f",dnn.enabled={bool(with_cudnn)}"
    use("cuda0")
    model, inputs = served(kind)
    requests = [inputs(1 + seed % 3, seed) for seed in range(12)]
    versions = [[each + shift for each in model.get_weights()] for shift in (0, 0.125)]
    ordinary = []
    for weights in versions:
        model.set_weights(weights)
        ordinary.append([as_bytes(model.predict(x)) for x in requests])
    assert ("Dnn" in str(model.predict_function.function.maker.fgraph)) == bool(with_cudnn)
    pool, current = ModelPool(model, THREADS, replay=True), [1]

    def check(number):
        if number % 100 == 0:
            with pool.updating():
                current[0] = 1 - current[0]
                model.set_weights(versions[current[0]])
                assert as_bytes(pool.predict(requests[0])) == ordinary[current[0]][0]
        answer = as_bytes(pool.predict(requests[number % 12]))
        assert answer in (ordinary[0][number % 12], ordinary[1][number % 12])

    hammer(check)
    assert pool.stats()["replayed"] > THREADS * (CALLS - 10), pool.stats()
    if kind == "lstm":
        with pytest.raises(IndexError):
            pool.predict(requests[0] + 20)
    large = inputs(70, 0)
    np.testing.assert_equal(pool.predict(large, 8), model.predict(large, 8))


@pytest.mark.real_gpu
def test_stateful_sessions():
    use("cuda0")
    model, inputs = served("stateful")
    ordinary = [model.predict(inputs(2, seed)) for seed in range(4)]
    model.reset_states()
    pool = ModelPool(model, 4, replay=True)

    def check(number):
        with pool.session() as session:
            for seed, expected in enumerate(ordinary):
                if number % 50 == seed:
                    with pytest.raises(IndexError):
                        session.predict(inputs(2, seed) + 20)
                np.testing.assert_array_equal(session.predict(inputs(2, seed)), expected)

    hammer(check, calls=400)
    assert pool.stats()["replayed"] > 0.9 * pool.stats()["calls"], pool.stats()


@pytest.mark.fresh_process
def test_the_direct_path_gives_kerass_results_and_errors(monkeypatch):
    import_theano("optimizer=fast_compile,linker=py")
    import keras

    ins = [keras.Input((4,)), keras.Input((None, 2))]
    turned = keras.layers.Lambda(lambda x: x.dimshuffle(0, 2, 1), (2, None))(ins[1])
    summed = keras.layers.Lambda(lambda x: x.sum(0, keepdims=True), (4,))(ins[0])
    model = keras.Model(ins, [keras.layers.Dropout(0.5)(ins[0]), turned, summed])
    pool = ModelPool(model, 2)
    a, b = floats(40, 4), floats(40, 3, 2)

    def outcome(subject, *args, **kwargs):
        try:
            return [(x.tolist(), x.dtype, x.strides) for x in subject.predict(*args, **kwargs)]
        except Exception as error:
            return type(error), str(error).partition("\n")[0]

    plain = [([a, b], {}), ([a[:1], b[:1, :1]], {}), ([a, b], {"batch_size": 7, "verbose": 0})]
    plain += [([a.astype("float64"), (b * 9).astype("int64")], {"batch_size": 64})]
    odd = [[a], a, [a, b[:5]], [a[:, :3], b], [a, b[..., :1]], [a[0], b], [a[:0], b[:0]], []]
    odd += [[a.tolist(), b], (a, b), dict(zip(model.input_names, (a, b))), None]
    options = [{"batch_size": 0}, {"batch_size": 2.5}, {"steps": 1}, {"misspelt": 1}]
    for x, kwargs in [*plain, *((x, {}) for x in odd), *(([a, b], each) for each in options)]:
        assert outcome(pool, x, **kwargs) == outcome(model, x, **kwargs), (x, kwargs)
    assert outcome(pool, [a, b], 3, batch_size=3)[0] is TypeError
    monkeypatch.delattr(keras.Model, "_standardize_user_data")
    assert all(isinstance(outcome(pool, x, **kwargs), list) for x, kwargs in plain)


@pytest.mark.any_gpu
def test_masking_is_replayed_and_a_layer_that_is_not_is_named(real):
    if not real:  # the simulator runs no kernel, so this checks only the graphs
        os.environ["THEANO_FLAGS"] += ",linker=py,optimizer_excluding=constant_folding"
    use("cuda0")
    import keras
    import theano

    start = {"kernel_initializer": from_numpy(0), "recurrent_initializer": from_numpy(1)}
    masking = keras.layers.Masking(input_shape=(None, 8))
    model = keras.Sequential([masking, keras.layers.LSTM(4, **start)])
    model._make_predict_function()
    assert recordable.skip_reason(model.predict_function.function) is None
    if real:
        pool = ModelPool(model, 1, replay=True)
        for length in range(1, 9):
            steps = floats(1, 9, 8, seed=length) * (np.arange(9) < length)[:, None]
            np.testing.assert_allclose(pool.predict(steps), model.predict(steps), atol=1e-6)
        assert pool.stats()["replayed"] == 5

    sorting = keras.layers.Lambda(theano.tensor.sort, (8,), input_shape=(8,), name="sorting")
    model = keras.Sequential([keras.layers.Activation("tanh", input_shape=(8,)), sorting])
    model._make_predict_function()
    reason = with_layers(recordable.skip_reason(model.predict_function.function), model)
    assert reason == "the host computes SortOp with a result of the GPU, in layer 'sorting'"


@pytest.mark.real_gpu
def test_with_many_shapes_only_large_batches_are_joined():
    import keras

    use("cuda0")
    model = keras.Sequential([keras.layers.GlobalAveragePooling1D(input_shape=(None, 2))])

    def count_apart():
        return sum(pool.stats()["not_batched_because"].values())

    def batches(length, callers):
        before, requests = count_apart(), floats(callers, 1, length, 2)
        with held(pool):
            futures = list(map(pool.submit, requests))
        np.testing.assert_allclose([each.result() for each in futures], requests.mean(2), 1e-5)
        return count_apart() - before or 1

    with ModelPool(model, 1, replay=True, max_batch_size=16) as pool:
        assert [batches(length, 2) for length in range(2, 12)] == [1] * 8 + [2] * 2
        pool.warm_up(floats(1, 10, 2))
        assert [batches(10, 2), batches(11, 8), batches(11, 2)] == [1, 1, 1]
