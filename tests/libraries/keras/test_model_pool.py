import contextlib
import http.client
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import ROOT
from support.backends import CPU, CUDA, backends, hammer, start, stream_modes
from support.servers import free_port, running

from threadctx import ThreadCtxError
from threadctx.integrations.keras import ModelPool

pytestmark = pytest.mark.keras


def build(kind):
    """A model, and 16 batches for it."""
    import keras
    from keras import layers

    def batches(*shape):
        return list(np.random.default_rng(len(shape)).random((16, 2, *shape), dtype="float32"))

    if kind == "multi-input":
        inputs = [keras.Input((4,)), keras.Input((2, 2))]
        joined = layers.concatenate([inputs[0], layers.Flatten()(inputs[1])])
        model = keras.Model(inputs, [layers.Dense(3)(joined), layers.Dense(1)(joined)])
        return model, [list(pair) for pair in zip(batches(4), batches(2, 2))]
    if kind == "dropout":
        stack = [layers.Dense(8, activation="relu", input_shape=(4,)), layers.Dropout(0.5)]
        return keras.Sequential([*stack, layers.Dense(3, activation="softmax")]), batches(4)
    lstm = layers.LSTM(3, batch_input_shape=(2, 2, 4), stateful=kind == "stateful")
    return keras.Sequential([lstm]), batches(2, 4)


def same(answer, expected):
    if isinstance(expected, list):
        return isinstance(answer, list) and all(map(np.array_equal, answer, expected))
    return np.array_equal(answer, expected)


@backends
@pytest.mark.parametrize("kind", ["dropout", "lstm", "multi-input"])
def test_every_prediction_equals_the_serial_one(backend, kind):
    start(backend)
    model, batches = build(kind)
    with ThreadPoolExecutor(2) as threads:  # before the model's first prediction
        modes = stream_modes(backend) * 2
        pools = list(threads.map(lambda mode: ModelPool(model, 4, private_streams=mode), modes))
    for pool in pools[: len(modes) // 2]:
        expected = [model.predict(batch) for batch in batches]

        def check(number, pool=pool, expected=expected):
            predict = pool.predict if number % 3 else pool.predict_on_batch
            assert same(predict(batches[number % 16]), expected[number % 16])

        hammer(check)
        with pytest.raises(ValueError, match="Error when checking"):
            pool.predict(np.ones((2, 99)))
        model.set_weights([weights + 0.25 for weights in model.get_weights()])
        assert not same(pool.predict(batches[0]), expected[0])
        assert same(pool.predict(batches[0], batch_size=2), model.predict(batches[0]))


@backends
def test_stateful_sessions(backend):
    start(backend)
    model, batches = build("stateful")
    expected = [model.predict(batch) for batch in batches[:3]]
    for private_streams in stream_modes(backend):
        pool = ModelPool(model, 4, private_streams=private_streams)
        pool.reset_states()
        assert same(pool.predict(batches[0]), expected[0])  # which moves the model's own state on

        def check(number, pool=pool):
            with pool.session() as session:
                assert same(session.predict(batches[1]), expected[1])
                session.reset_states()
                for batch, answer in zip(batches, expected):
                    assert same(session.predict_on_batch(batch), answer)

        hammer(check, calls=500)  # four predictions each
        assert same(model.predict(batches[1]), expected[1])


@pytest.mark.fresh_process
def test_misuse_is_explained():
    start("cpu")
    import keras

    with pytest.raises(TypeError, match=r"keras\.Model"):
        ModelPool(print, 1)
    with pytest.raises(ThreadCtxError, match="input_shape"):
        ModelPool(keras.Sequential([keras.layers.Dense(1)]), 1)


@pytest.mark.parametrize("backend", [CPU, CUDA, pytest.param("all", marks=pytest.mark.real_gpus)])
def test_the_web_server_example(backend, tmp_path):
    port = free_port()

    def post(rows):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
            link.request("POST", "/", json.dumps(rows))
            response = link.getresponse()
            return response.status, json.load(response)

    requests = np.random.default_rng(0).random((100, 8, 4)).tolist()
    script = ROOT / "examples" / "keras_server.py"
    with running(sys.executable, script, backend, port, folder=tmp_path, port=port):
        serial = list(map(post, requests))
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(post, requests)) == serial
        assert post([[1, 2]])[0] == 400
    assert {status for status, _ in serial} == {200}
    np.testing.assert_allclose(np.sum([answer for _, answer in serial], axis=2), 1, rtol=1e-5)


@pytest.mark.fresh_process
def test_it_follows_a_change_of_layers_and_refuses_half_an_update():
    import contextvars

    start("cpu")
    import keras

    model, (x, *_) = build("dropout")
    with ModelPool(model, 2, max_batch_size=8) as pool:
        for width in (5, 6, 7):
            with pool.updating():
                waiting = contextvars.Context().run(pool.submit, x)
                model.pop()
                model.add(keras.layers.Dense(width))
            answers = [waiting.result(), pool.predict(x), pool.predict(x), pool.predict_on_batch(x)]
            np.testing.assert_allclose(answers, [model.predict(x)] * 4, rtol=1e-5)
            assert (answers[0].shape, pool.stats()["calls"] > 0) == ((2, width), True)
        with pytest.raises(OSError), pool.updating():
            raise OSError  # before any change
        pool.predict(x)
        with pytest.raises(OSError), pool.updating():
            model.layers[0].set_weights(model.layers[0].get_weights())
            raise OSError
        with pytest.raises(ThreadCtxError, match="half old and half new"):
            pool.predict(x)
        with pool.updating():
            model.set_weights(model.get_weights())
        pool.predict(x)
