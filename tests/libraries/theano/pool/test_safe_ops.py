"""Each op that replay allows is in a graph here, which a real GPU replays with changing inputs."""

import os

import numpy as np
import pytest
from support import import_theano
from support.placement import floats

from threadctx._libraries.theano.graphs import all_nodes
from threadctx._libraries.theano.pool import recordable, safe_ops
from threadctx.integrations.theano import FunctionPool, use

pytestmark = pytest.mark.theano


def graphs(theano, has_cudnn):
    tt, nnet = theano.tensor, theano.tensor.nnet
    from theano.sandbox.rng_mrg import MRG_RandomStreams
    from theano.tensor.nnet.neighbours import images2neibs
    from theano.tensor.signal.pool import pool_2d

    def weights(*shape):
        return theano.shared(floats(*shape))

    def with_gradients(output, *of):
        return [output, *theano.grad((output**2).sum(), list(of))]

    x, ids, w, v = tt.fmatrix(), tt.lvector(), weights(8, 8), weights(8)
    images, volumes = x.reshape((2, 2, 4, 4)), x.reshape((1, 1, 4, 4, 4))
    flat, solid = weights(3, 2, 2, 2), weights(2, 1, 2, 2, 2)
    scores = nnet.softmax(x.dot(w) + v)
    normalized = nnet.bn.batch_normalization_train(x, v, v)[0]
    for outputs in [
        [x.dot(w) + x, x.dot(v), x + tt.outer(v, x[0]), x.sum(0), *tt.max_and_argmax(x, 1)],
        [tt.batched_dot(x.reshape((2, 4, 8)), x.reshape((2, 8, 4))), x.cumsum(1)],
        [tt.eye(x.shape[0]) * x, tt.alloc(x[0], 3, 8), *tt.split(x, [3, 5], 2)],
        [tt.concatenate([x, w]), tt.inc_subtensor(x[1:3], v), nnet.softmax(x)],
        [x.argmax(1), (x > 0.5).any(1), tt.extra_ops.to_one_hot(ids, 8)],
        with_gradients(w[ids] * x, w),
        with_gradients(scores, w) if has_cudnn else [scores],
        with_gradients(nnet.categorical_crossentropy(scores, ids), w),
        with_gradients(nnet.conv2d(images, flat), x, flat),
        with_gradients(nnet.conv3d(volumes, solid), x, solid),
        with_gradients(pool_2d(images, (2, 2), True), x),
        with_gradients(pool_2d(images, (2, 2), True, mode="average_exc_pad"), x),
        [images2neibs(images, (2, 2))],
        [*with_gradients(normalized, x), nnet.bn.batch_normalization_test(x, v, v, v, v)],
        [x * (MRG_RandomStreams(1).uniform((8, 8), nstreams=8) < 2)],
    ]:
        on_host = [each.transfer("cpu") for each in outputs]
        yield theano.function([x, ids], on_host, on_unused_input="ignore")


@pytest.mark.parametrize(
    "has_cudnn",
    [
        pytest.param(False, marks=pytest.mark.any_gpu),
        pytest.param(True, marks=pytest.mark.real_gpu),
    ],
)
def test_each_safe_op(has_cudnn, real):
    os.environ["THEANO_FLAGS"] += f",dnn.enabled={has_cudnn}"
    if not real:  # the simulator runs no kernel, so this checks only the graphs
        os.environ["THEANO_FLAGS"] += ",linker=py,optimizer_excluding=constant_folding"
    use("cuda0")
    seen = set()
    for function in graphs(import_theano(), has_cudnn):
        assert recordable.skip_reason(function) is None
        seen |= {type(node.op).__name__ for node in all_nodes(function)}
        if real:
            with FunctionPool(function, 1, replay=True) as pool:
                for seed in range(8):
                    args = floats(8, 8, seed=seed), (floats(8, seed=seed) * 8).astype("int64")
                    for found, expected in zip(pool(*args), function(*args)):
                        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
                assert pool.stats()["replayed"] == 5, pool.stats()
    assert (safe_ops.WITH_CUDNN if has_cudnn else safe_ops.ON_GPU) - seen == set()
