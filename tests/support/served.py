"""One small model behind each back end of the serving pool: the mean of some rows of a table."""

import contextlib
import threading

import numpy as np
import pytest

from support import import_theano, wait_until
from threadctx import ReplicaPool
from threadctx._serving.requests import Call

TABLE = np.random.default_rng(0).random((50, 6), dtype="float32")
BAD = 50


def ids(seed, rows=1, length=3):
    return np.random.default_rng(seed).integers(0, BAD, (rows, length))


def expected(x):
    return TABLE[x].mean(1)


def check(answer, x):
    np.testing.assert_allclose(np.asarray(answer), expected(x), rtol=1e-5)


class Callables:
    """`make` takes a pool's options, and `take` turns an array into its argument."""

    refuses_bad_ids, take = True, staticmethod(np.asarray)

    def make(self, size=1, **options):
        def load():
            if "max_batch_size" not in options:
                return expected
            return lambda items: list(map(expected, items))

        return ReplicaPool(load, size, **options)


class Torch:
    refuses_bad_ids = True

    def __init__(self, device="cpu", **options):
        import torch

        class Mean(torch.nn.Embedding):
            def forward(self, x):
                return super().forward(x).mean(1)

        self.model = Mean.from_pretrained(torch.tensor(TABLE)).to(device).eval()
        self.options, self.take = options, torch.from_numpy

    def make(self, size=1, **options):
        from threadctx.integrations.torch import ModelPool

        pool = ModelPool(self.model, size, **self.options, **options)
        pool.warm_up(self.take(ids(0)))
        return pool


class Theano:
    refuses_bad_ids, take = True, staticmethod(np.asarray)

    def __init__(self, device="cpu", **options):
        from threadctx.integrations.theano import use

        self.theano, self.options = import_theano(), options
        use(device)

    def make(self, size=1, **options):
        from threadctx.integrations.theano import FunctionPool

        x, table = self.theano.tensor.lmatrix(), self.theano.shared(TABLE)
        mean = table[x].sum(1) / x.shape[1].astype("float32")
        return FunctionPool(self.theano.function([x], mean), size, **self.options, **options)


class Keras(Theano):
    def make(self, size=1, **options):
        import keras

        from threadctx.integrations.keras import ModelPool

        table = keras.layers.Embedding(*TABLE.shape, embeddings_initializer=lambda *_, **__: TABLE)
        mean = keras.layers.Lambda(lambda x: x.sum(1) / x.shape[1].astype("float32"), (6,))
        x = keras.Input((None,), dtype="int64")
        return ModelPool(keras.Model(x, mean(table(x))), size, **self.options, **options)


def _case(name, make, *marks):
    return pytest.param(make, id=name, marks=[getattr(pytest.mark, mark) for mark in marks])


back_ends = pytest.mark.parametrize(
    "backend",
    [
        _case("callables", Callables, "any_gpu"),
        _case("torch", Torch, "torch"),
        _case("torch-replay", lambda: Torch("cuda", replay=True), "real_gpu"),
        _case("theano", Theano, "theano", "fresh_process"),
        _case("theano-replay", lambda: Theano("cuda0", replay=True), "theano", "real_gpu"),
        _case("keras", Keras, "keras", "fresh_process"),
        _case("keras-replay", lambda: Keras("cuda0", replay=True), "keras", "real_gpu"),
    ],
)


@contextlib.contextmanager
def held(pool):
    """Keeps every replica busy, so that calls have to wait."""
    scheduler, busy, go = pool._scheduler, [], threading.Event()

    def hold(slot):
        scheduler.call_on(slot, Call(), lambda *_: (busy.append(slot), go.wait()))

    threads = [threading.Thread(target=hold, args=[slot]) for slot in scheduler.slots]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: len(busy) == len(threads))
        yield
    finally:
        go.set()
        for thread in threads:
            thread.join()


def together(pool, items, **options):
    """The futures of calls that all had to wait."""
    with held(pool):
        return [pool.submit(item, **options) for item in items]
