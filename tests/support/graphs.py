"""Theano graphs and ops that several tests use. Import this after Theano has its flags."""

import numpy as np
import theano
import theano.tensor as tt

from threadctx import driver


def query_functions(weights, use_blas=True):
    """clear, add and score: three functions over one private state and shared weights."""
    state, step = theano.shared(np.zeros(weights.get_value().shape[0], "float32")), tt.fvector()
    # OpenCL's gemv lets NaN through from the uninitialised output that Theano gives it.
    product = tt.dot(state, weights) if use_blas else (state[:, None] * weights).sum(axis=0)
    return [
        theano.function([], updates={state: state * 0}),
        theano.function([step], updates={state: state + step}),
        theano.function([], product.mean()),
    ]


def query(functions, x):
    clear, add, score = functions
    clear()
    add(x)
    add(x)
    return score()


class WhereDirect(theano.Op):
    """Gives the current device. It counts as an op that calls cuda_enter, as cuDNN's do."""

    __props__ = ()

    def make_node(self, x):
        return theano.Apply(self, [x], [tt.lscalar()])

    def perform(self, node, inputs, outputs):
        device = driver.get_device()
        outputs[0][0] = np.array(-1 if device is None else device)
