"""The proof that rows are independent: right models, faulty ones, and random graphs."""

import pickle
import random

import numpy as np
import pytest
from support import import_theano
from support.placement import floats

from threadctx._libraries.keras.blame import with_layers
from threadctx._libraries.theano.pool.row_proof import prove_rows_apart

pytestmark = pytest.mark.theano
NO_COMPILER = "cxx=,mode=FAST_COMPILE,optimizer=None"
NO_ROW = "it does not return a row for each input"


def why_rows_mix(function, scalars):
    return prove_rows_apart(function, scalars)[0]


def needs_one_row_trial(function, scalars):
    return prove_rows_apart(function, scalars)[1]


def compiled(theano, inputs, outputs):
    mode = theano.Mode(linker="py", optimizer=None)
    return theano.function(inputs, outputs, mode=mode, on_unused_input="ignore")


def parts(theano):
    tt = theano.tensor
    x, cube, ids = tt.fmatrix(), tt.ftensor3(), tt.lmatrix()
    weights = theano.shared(floats(4, 4))
    return tt, x, cube, ids, weights


def arguments(rows, seed=0):
    ids = np.random.default_rng(seed).integers(0, 4, (rows, 3))
    return floats(rows, 4, seed=seed), floats(rows, 3, 4, seed=seed + 1), ids


def check_rows_alone(function, arrays, label):
    alone = [function(*(each[i : i + 1] for each in arrays)) for i in range(len(arrays[0]))]
    assert all(len(each) == 1 for each in alone), label
    np.testing.assert_allclose(function(*arrays), np.concatenate(alone), 1e-4, 1e-5, err_msg=label)


@pytest.mark.fresh_process
def test_right_graphs_are_proved():
    theano = import_theano(NO_COMPILER)
    from theano.ifelse import ifelse

    tt, x, cube, ids, w = parts(theano)
    by_time = cube.dimshuffle(1, 0, 2)
    recur = lambda now, state: tt.tanh(now + state.dot(w))  # noqa: E731
    two_back = {"initial": tt.zeros((2, x.shape[0], 4)), "taps": [-2, -1]}
    graphs = {
        "itself": x,
        "mean of a table's rows": w[ids].sum(1) / ids.shape[1].astype("float32"),
        "network": tt.nnet.softmax(tt.tanh(x.dot(w) + w[0]).dot(w)),
        "transposed": w.dot(x.T).T,
        "statistics": (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True),
        "argmax": cube.argmax(2) + cube.max(-1),
        "along a row": tt.sort(x.cumsum(1)[:, ::-1], 1) + tt.roll(x, 1, 1),
        "columns": x[:, [2, 0]],
        "tensordot": tt.tensordot(cube, w, [[2], [0]]),
        "time first": (by_time.dot(w) + w[ids.T]).sum(0),
        "batched dot": tt.batched_dot(cube, x),
        "flattened": cube.flatten(2),
        "merged and split": tt.exp(cube.reshape((-1, cube.shape[2]))).reshape(cube.shape),
        "tiled": tt.tile(x, (1, 2)) + x.repeat(2, 1),
        "constant rows": tt.ones((x.shape[0], 2)),
        "set": tt.set_subtensor(x[:, 1:], cube[:, :, 0]),
        "branch on weights": ifelse(w.sum() > 0, x, -x),
        "scan": theano.scan(recur, by_time, tt.zeros_like(x))[0][-1],
        "taps": theano.scan(lambda now, a, b: now + a * b, by_time, two_back)[0][-1],
    }
    for name, output in graphs.items():
        function = compiled(theano, [x, cube, ids], output)
        assert why_rows_mix(function, {}) is None, name
        assert not needs_one_row_trial(function, {}), name
        check_rows_alone(function, arguments(3), name)


@pytest.mark.fresh_process
def test_faulty_graphs_are_refused():
    theano = import_theano(NO_COMPILER)
    from theano.ifelse import ifelse
    from theano.sandbox.rng_mrg import MRG_RandomStreams

    class Sum(theano.Op):  # has the name of an op with a rule
        itypes = otypes = (theano.tensor.fmatrix,)
        axis = (1,)

        def perform(self, node, inputs, outputs):
            outputs[0][0] = inputs[0]

    tt, x, cube, ids, w = parts(theano)
    rows, by_time, zeros = x.shape[0], cube.dimshuffle(1, 0, 2), tt.zeros_like(x)
    late = theano.scan(lambda now, a, b: (b, now - b.mean(0)), by_time, [zeros, zeros])[0][0]
    noisy = lambda state: state + MRG_RandomStreams(1).uniform((4,), nstreams=1)  # noqa: E731
    until = lambda state: (state * 2, theano.scan_module.until(state.max() > 9))  # noqa: E731
    graphs = [
        ("Sum works across rows", x / x.sum()),
        ("Sum works across rows", x - x.mean(0)),
        ("MaxAndArgmax works across rows", x - x.max(0)),
        ("CumOp works across rows", x.cumsum(0)),
        ("CumOp works across rows", x.cumsum().reshape(x.shape)),
        ("SortOp works across rows", tt.sort(x, 0)),
        ("Softmax works across rows", tt.nnet.softmax(x.T).T),
        ("Subtensor works across rows", x[::-1]),
        ("Subtensor works across rows", x - x[0]),
        ("Mod uses the number of rows", tt.roll(x, 1, 0)),
        ("Dot works across rows", x.dot(x.T).dot(x)),
        ("Dot works across rows", w.dot(x)),
        ("AdvancedSubtensor1 works across rows", x[ids[:, 0]]),
        ("Join works across rows", tt.concatenate([x, x])),
        ("IncSubtensor works across rows", tt.set_subtensor(x[0], 0)),
        ("IncSubtensor works across rows", tt.set_subtensor(x[:, 0], w[0])),
        ("Add works across rows", x + w),
        ("Add works across rows", x + x.T),
        ("Add works across rows", (tt.tile(x, (2, 1)) + x.repeat(2, 0)).reshape((rows, -1))),
        ("Reshape works across rows", x.T.reshape((-1, 4))),
        ("Reshape uses the number of rows", x.T.reshape(x.shape)),
        ("Reshape uses the number of rows", x.reshape((4, rows)).T),
        ("TrueDiv uses the number of rows", x / rows),
        ("Cast uses the number of rows", x / x.shape.astype("float32")[0]),
        ("TrueDiv uses the number of rows", x / x.size),
        ("ARange uses the number of rows", x + tt.arange(rows)[:, None]),
        ("Subtensor uses the number of rows", x + w[:rows]),
        ("Alloc uses the number of rows", tt.alloc(w[0], 2, rows).T),
        ("Alloc uses the number of rows", tt.ones((rows, rows))),
        ("Rebroadcast needs a single row", tt.addbroadcast(x, 0)),
        ("GT uses the number of rows", ifelse(rows > 1, x, -x)),
        ("IfElse works across rows", ifelse(w.sum() > 0, x, x.T)),
        ("Scan works across rows", theano.scan(tt.add, x, tt.zeros(4))[0]),
        ("Scan works across rows", theano.scan(lambda a: a * 2, None, x, n_steps=rows)[0][-1]),
        ("Scan works across rows", theano.scan(lambda a: a.T, None, x, n_steps=2)[0][-1]),
        ("Scan is not known", theano.scan(until, None, x, n_steps=5)[0][-1]),
        ("Sum works across rows", late[-1]),
        ("it draws random numbers", x + MRG_RandomStreams(1).uniform((4,), nstreams=1)),
        ("it draws random numbers", x * tt.shared_randomstreams.RandomStreams().normal(x.shape)),
        ("it draws random numbers", theano.scan(noisy, None, x, n_steps=2)[0][-1]),
        ("Print is not known", theano.printing.Print()(x)),
        ("Sum is not known", Sum()(x)),
        ("Sum is not known", x.dot(Sum()(w))),
        *((NO_ROW, each) for each in (x.T, w * 2, x.flatten(), x.repeat(2, 0), x.shape, [x, x.T])),
        (NO_ROW, tt.tile(x, (2, 1))),
    ]
    for expected, output in graphs:
        reason = why_rows_mix(compiled(theano, [x, cube, ids], output), {})
        assert str(reason).startswith(expected), reason


@pytest.mark.fresh_process
def test_a_scalar_chooses_the_branch():
    theano = import_theano(NO_COMPILER)
    from theano.ifelse import ifelse

    tt, x, *_ = parts(theano)
    phase = tt.bscalar()
    for choose in (ifelse, tt.switch):
        function = compiled(theano, [x, phase], choose(phase.astype("int32") > 0, x[::-1], x))
        assert why_rows_mix(function, {1: np.array(0)}) is None
        assert why_rows_mix(function, {1: 1}).op == why_rows_mix(function, {}).op == "Subtensor"


@pytest.mark.fresh_process
def test_one_row_shows_whether_a_reshape_divides_evenly():
    theano = import_theano(NO_COMPILER)
    x = theano.tensor.fmatrix()
    function = compiled(theano, [x], x.reshape((-1, 4))[:, ::-1].reshape(x.shape))
    assert why_rows_mix(function, {}) is None
    assert needs_one_row_trial(function, {})
    check_rows_alone(function, [floats(3, 8)], "a row of 8")
    with pytest.raises(ValueError, match="reshape"):
        function(floats(1, 2))


@pytest.mark.fresh_process
def test_the_graph_survives_optimisation_givens_and_pickling():
    theano = import_theano("cxx=")
    tt, x, _, _, w = parts(theano)
    hidden = tt.fmatrix()
    for given, op in ((tt.tanh(x.dot(w)) + 1, None), (x.cumsum(0), "CumOp")):
        function = theano.function([x], hidden * 2, givens={hidden: given})
        for each in (function, pickle.loads(pickle.dumps(function)), function.copy()):
            assert getattr(why_rows_mix(each, {}), "op", why_rows_mix(each, {})) == op


@pytest.mark.any_gpu
def test_weights_may_be_on_a_gpu():
    theano = import_theano("device=cuda0")
    _, x, _, ids, w = parts(theano)
    assert isinstance(w.type, theano.gpuarray.GpuArrayType)
    for output, expected in ((x.dot(w.T) + w[ids].sum(1), None), (w.dot(x), "Dot")):
        reason = why_rows_mix(compiled(theano, [x, ids], output), {})
        assert (reason and reason.op) == expected


def random_step(tt, pick, value, earlier):
    """One op, on whichever axis comes up."""
    axis, other = pick.randrange(value.ndim), pick.choice(earlier)
    order, shape = pick.sample(range(value.ndim), value.ndim), list(value.shape)
    at = (slice(None),) * axis
    steps = [
        lambda: tt.tanh(value) + other,
        lambda: value / other.shape[pick.randrange(other.ndim)].astype("float32"),
        lambda: value.dimshuffle(order),
        lambda: value.sum(axis, keepdims=pick.random() < 0.5),
        lambda: value.cumsum(axis),
        lambda: tt.sort(value, axis),
        lambda: value[(*at, pick.choice([0, slice(None, None, -1), slice(1, None)]))],
        lambda: tt.inc_subtensor(value[(*at, 0)], pick.choice([1, other])),
        lambda: tt.concatenate([value, other], axis),
        lambda: value.repeat(2, axis),
        lambda: tt.tile(value, [1 + (each == axis) for each in range(value.ndim)]),
        lambda: value.flatten(axis + 1),
        lambda: value.reshape([shape[each] for each in order]),
        lambda: value.reshape([-1, *shape[axis + 1 :]]).cumsum(-1).reshape(shape),
        lambda: value.reshape(other.shape, other.ndim),
        lambda: value.reshape((-1, pick.choice([2, 4, 8]))),
        lambda: value.reshape((earlier[0].shape[0], -1)),
        lambda: value.dot(other),
        lambda: tt.alloc(value, other.shape[0], *shape),
    ]
    return pick.choice(steps)()


@pytest.mark.fresh_process
def test_whatever_is_proved_gives_each_row_its_own_answer():
    theano = import_theano(NO_COMPILER)
    tt, x, cube, _, w = parts(theano)
    arrays, proved, refused = (floats(4, 4), floats(4, 4, 4, seed=1)), 0, 0  # all axes fit
    for seed in range(400):
        pick, earlier = random.Random(seed), [x, cube, w]
        value = pick.choice([x, cube])
        for _ in range(pick.randint(2, 4)):
            try:
                result = random_step(tt, pick, value, earlier)
            except (TypeError, ValueError, IndexError):  # the ranks do not fit
                continue
            if 0 < result.ndim <= 4:
                earlier.append(value := result)
        function = compiled(theano, [x, cube], value)
        if why_rows_mix(function, {}):
            refused += 1
            continue
        try:
            function(*arrays)
        except (ValueError, IndexError):  # the lengths do not fit
            continue
        if needs_one_row_trial(function, {}) and not gives_one_row(function, arrays):
            continue
        check_rows_alone(function, arrays, f"seed {seed}")
        proved += 1
    assert min(proved, refused) > 50


def gives_one_row(function, arrays):
    try:
        return len(function(*(each[:1] for each in arrays))) == 1
    except ValueError:
        return False


def why_model_mixes(theano, model, phase=0):
    import keras

    inputs = [*model.inputs, keras.backend.learning_phase()]
    return why_rows_mix(compiled(theano, inputs, model.outputs), {len(model.inputs): phase})


def model_of(shape, *steps):
    import keras

    value = first = keras.Input(shape)
    for step in steps:
        value = step(value)
    return keras.Model(first, value)


def start_keras(monkeypatch):
    theano = import_theano(NO_COMPILER)
    import keras

    # Keras would compile a function for each random weight.
    for kind in (keras.initializers.VarianceScaling, keras.initializers.RandomUniform):
        monkeypatch.setattr(kind, "__call__", lambda self, shape, dtype=None: floats(*shape))
    return theano, keras.layers, keras.backend


@pytest.mark.keras
@pytest.mark.fresh_process
def test_keras_layers_are_proved(monkeypatch):
    theano, layers, _ = start_keras(monkeypatch)
    flat, series, image = (4,), (3, 4), (6, 6, 2)
    first = {"data_format": "channels_first"}

    def masked():
        return layers.Embedding(9, 4, mask_zero=True)

    def twice(layer):
        return lambda value: layer([value, value])

    models = [
        (flat, layers.Dense(3, activation="softmax"), layers.RepeatVector(2), layers.Flatten()),
        (series, layers.Dense(3), layers.Activation("softmax"), layers.Permute((2, 1))),
        (series, layers.Reshape((-1, 2)), layers.ZeroPadding1D(), layers.UpSampling1D()),
        ((None,), masked(), layers.LSTM(2, return_sequences=True), layers.GRU(2)),
        ((3,), masked(), layers.GRU(2, unroll=True, go_backwards=True)),
        ((3,), masked(), layers.GlobalAveragePooling1D()),
        (
            series,
            layers.Masking(),
            layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True)),
        ),
        (series, layers.LSTM(2, go_backwards=True)),
        (series, layers.SimpleRNN(1, unroll=True, return_sequences=True), layers.SimpleRNN(1)),
        (series, layers.TimeDistributed(layers.Dense(2, activation="softmax"))),
        ((None, 3), layers.TimeDistributed(masked()), layers.TimeDistributed(layers.GRU(2))),
        ((None, *image), layers.TimeDistributed(layers.Conv2D(2, 3))),
        (series, layers.Conv1D(2, 2, padding="same"), layers.MaxPooling1D(), layers.Conv1D(2, 1)),
        (series, layers.Conv1D(2, 2, padding="causal"), layers.GlobalMaxPooling1D()),
        (image, layers.Conv2D(2, 2, padding="same"), layers.MaxPooling2D(padding="same")),
        (image, layers.Conv2D(2, 1, **first), layers.AveragePooling2D(**first), layers.Flatten()),
        (image, layers.ZeroPadding2D(), layers.UpSampling2D(), layers.GlobalAveragePooling2D()),
        (image, layers.Conv2DTranspose(2, 3), layers.SeparableConv2D(2, 3), layers.Cropping2D(1)),
        (series, twice(layers.Concatenate()), twice(layers.Add()), twice(layers.Multiply())),
        (series, twice(layers.Dot(2, normalize=True))),
        (flat, twice(layers.Dot(1))),
        (flat, layers.BatchNormalization(), layers.Dropout(0.5), layers.GaussianNoise(1)),
        (image, layers.BatchNormalization(axis=1), layers.SpatialDropout2D(0.5), layers.PReLU()),
    ]
    reasons = {i: why_model_mixes(theano, model_of(*each)) for i, each in enumerate(models)}
    assert {i: reason for i, reason in reasons.items() if reason} == {}


@pytest.mark.keras
@pytest.mark.fresh_process
def test_faulty_keras_models_are_refused(monkeypatch):
    theano, layers, backend = start_keras(monkeypatch)
    dropout = model_of((4,), layers.Dropout(0.5))
    assert why_model_mixes(theano, dropout, 1) == "it draws random numbers"
    normalised = model_of((4,), layers.BatchNormalization())
    assert why_model_mixes(theano, normalised, 1).op == "AbstractBatchNormTrain"

    def rank(rows):
        return backend.concatenate([rows[:, :1], rows[:, 1:] / backend.sum(rows[:, 1:])])

    model = model_of((2,), layers.Lambda(rank, output_shape=(2,), name="rank"))
    line = rank.__code__.co_firstlineno + 1
    expected = f"Sum works across rows, at test_row_proof.py:{line}, in layer 'rank'"
    assert with_layers(why_model_mixes(theano, model), model) == expected
