"""`fit` and `train_on_batch` through a pool with replay, beside the model's own."""

import gc
import os
import threading

import numpy as np
import pytest
from support.models import build, from_numpy, linear
from support.placement import floats

from threadctx._libraries.theano.pool import recordable
from threadctx._libraries.theano.pool.stages import Stages
from threadctx.integrations.keras import ModelPool
from threadctx.integrations.theano import use

pytestmark = pytest.mark.keras
ROWS, BATCH, EPOCHS = 44, 8, 6  # so each epoch ends with a short batch


def classifier(kind, optimizer):
    """Compiled, and the same each time, with its data."""
    import keras
    from keras import layers

    start = {"kernel_initializer": from_numpy(0)}
    if kind == "dense":
        stack, x = [layers.Dense(8, activation="tanh", input_shape=(4,), **start)], floats(ROWS, 4)
    elif kind == "convolutional":
        first = layers.Conv2D(4, 3, activation="relu", input_shape=(8, 8, 2), **start)
        stack, x = [first, layers.MaxPooling2D(), layers.Flatten()], floats(ROWS, 8, 8, 2)
    else:
        first = layers.Embedding(20, 4, embeddings_initializer=from_numpy(2), mask_zero=True)
        stack = [first, layers.LSTM(4, recurrent_initializer=from_numpy(1), **start)]
        x = (floats(ROWS, 5) * 20).astype("int32")
    stack += [layers.BatchNormalization(), layers.Dropout(0.25, seed=1)]
    model = keras.Sequential([*stack, layers.Dense(3, activation="softmax", **start)])
    labels, is_sparse = np.arange(ROWS) % 3, kind == "lstm"
    chosen = {
        "sgd": lambda: keras.optimizers.SGD(0.05, momentum=0.9, decay=0.01),
        "rmsprop": lambda: keras.optimizers.RMSprop(0.01, epsilon=1e-3),
        "adam": lambda: keras.optimizers.Adam(0.01, epsilon=1e-3, clipnorm=1.0),
    }[optimizer]()
    model.compile(chosen, "sparse_" * is_sparse + "categorical_crossentropy", metrics=["accuracy"])
    return model, x, labels if is_sparse else np.eye(3, dtype="float32")[labels]


def fit(subject, model, x, y):
    import keras

    def cool(batch, logs):
        rate = model.optimizer.lr
        keras.backend.set_value(rate, keras.backend.get_value(rate) * 0.97)

    np.random.seed(0)
    callbacks = [keras.callbacks.LambdaCallback(on_batch_end=cool)]
    weights = 0.5 + floats(ROWS)
    return subject.fit(x, y, BATCH, EPOCHS, 0, callbacks, sample_weight=weights).history


def assert_same_state(model, other):
    for found, expected in zip(state_of(model), state_of(other)):
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=2e-4)


def state_of(model):
    return model.get_weights() + model.optimizer.get_weights()


@pytest.mark.real_gpu
@pytest.mark.parametrize(
    ("kind", "optimizer", "cudnn"),
    [
        ("dense", "sgd", False),
        ("dense", "adam", True),
        ("convolutional", "rmsprop", True),
        ("lstm", "adam", False),
    ],
)
def test_it_learns_what_the_model_would(kind, optimizer, cudnn):
    os.environ["THEANO_FLAGS"] += f",dnn.enabled={cudnn}"
    use("cuda0")
    (plain, x, y), (model, _, _) = classifier(kind, optimizer), classifier(kind, optimizer)
    pool = ModelPool(model, 1, replay=True)
    expected, found = fit(plain, plain, x, y), fit(pool, model, x, y)
    counts = pool.stats()
    assert (counts["calls"], counts["replayed"]) == (6 * EPOCHS, 6 * EPOCHS - 6), counts
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-3)
    assert_same_state(model, plain)
    if kind == "lstm":
        before = state_of(model)
        with pytest.raises(IndexError):
            pool.train_on_batch(x[:BATCH] + 20, y[:BATCH])
        np.testing.assert_equal(model.get_weights(), before[: len(model.weights)])
    np.testing.assert_allclose(pool.predict(x[:4]), plain.predict(x[:4]), atol=1e-3)


@pytest.mark.real_gpu
def test_it_mixes_with_other_changes_and_resumes_from_a_copy():
    use("cuda0")
    (plain, x, y), (model, _, _) = build("lstm"), build("lstm")
    pool = ModelPool(model, 1, replay=True)

    def life(subject, own):
        losses = [subject.train_on_batch(x, y) for _ in range(5)]
        own.set_weights([each / 2 for each in own.get_weights()])
        losses += [subject.train_on_batch(x, y), own.train_on_batch(x, y)]
        with pytest.raises(ValueError, match="shape"):
            subject.train_on_batch(x[:, :2], y)
        losses += [subject.train_on_batch(x, y) for _ in range(10)]
        own.compile("rmsprop", "mse")
        return losses + [subject.train_on_batch(x, y) for _ in range(5)]

    np.testing.assert_allclose(life(pool, model), life(plain, plain), rtol=1e-4)
    assert pool.stats()["replayed"] >= 10, pool.stats()
    resumed = build("lstm")[0]  # as load_model does, which would need h5py
    resumed.compile("rmsprop", "mse")
    resumed.set_weights(model.get_weights())
    resumed._make_train_function()
    resumed.optimizer.set_weights(model.optimizer.get_weights())
    for subject in (resumed, pool, plain):
        subject.train_on_batch(x, y)
    assert_same_state(resumed, plain)
    assert_same_state(model, plain)


@pytest.mark.real_gpus
def test_predictions_on_each_gpu_see_whole_steps():
    use("cuda0")
    (plain, x), (model, _) = linear(), linear()
    y = np.ones(len(x), "float32")
    versions = [plain.predict(x)]
    for _ in range(200):
        plain.train_on_batch(x, y)
        versions.append(plain.predict(x))
    pool, answers = ModelPool(model, 3, devices="all", replay=True), []
    training = threading.Thread(target=lambda: [pool.train_on_batch(x, y) for _ in range(200)])
    training.start()
    while training.is_alive():
        answers.append(pool.predict(x))
    assert all(np.abs(np.array(versions) - each).max((1, 2)).min() < 1e-5 for each in answers)
    assert len({each.tobytes() for each in answers}) > 10
    for _ in range(6):
        np.testing.assert_allclose(pool.predict(x), versions[-1], atol=1e-5)
    assert sum(pool.stats()["not_replayed_because"].values()) <= 3 * 4, pool.stats()


@pytest.mark.real_gpu
def test_closing_lets_go_of_the_step():
    from threadctx._libraries.theano.pool.step import Step

    use("cuda0")
    model, x, y = build("dense")
    with ModelPool(model, 1, replay=True) as pool:
        pool.fit(x, y, 2, verbose=0)
    assert not any(type(each) is Step for each in gc.get_objects())
    assert pool.stats()["replayed"] == 5


@pytest.mark.any_gpu
def test_nothing_keeps_a_step_from_being_recorded():
    os.environ["THEANO_FLAGS"] += ",linker=py,optimizer_excluding=constant_folding"
    use("cuda0")
    model, _, _ = classifier("dense", "adam")
    model._make_train_function()
    function = model.train_function.function
    assert recordable.skip_reason(function) == "it updates a variable on the host"
    assert recordable.skip_reason(Stages(function).middle) is None


@pytest.mark.fresh_process
def test_on_the_cpu_it_trains_the_ordinary_way():
    os.environ["THEANO_FLAGS"] += ",optimizer=fast_compile,linker=py"
    (plain, x, y), (model, _, _) = build("dense"), build("dense")
    pool = ModelPool(model, 1, replay=True)
    for subject in (pool, plain):
        subject.fit(x, y, 8, verbose=0, shuffle=False)
        subject.train_on_batch(x, y)
    np.testing.assert_equal(state_of(model), state_of(plain))
    reasons = {"it does not run on one CUDA GPU": 3}
    stats = pool.stats()
    assert (stats["calls"], stats["replayed"], stats["not_replayed_because"]) == (3, 0, reasons)
