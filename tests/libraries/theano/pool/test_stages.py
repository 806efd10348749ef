"""A function that is cut into the host's stages and the GPU's still computes the same."""

import numpy as np
import pytest
from support.backends import CUDA, OPENCL, start
from support.placement import floats

from threadctx._libraries.theano.pool import recordable, safe_ops
from threadctx._libraries.theano.pool.rewrites import column_sums
from threadctx._libraries.theano.pool.stages import Stages

pytestmark = pytest.mark.theano


@pytest.mark.parametrize("backend", [OPENCL, CUDA])
def test_a_counter_a_decaying_rate_and_a_running_total(backend):
    theano = start(backend)
    x, weights = theano.tensor.fmatrix(), theano.shared(floats(3, 3))
    count, total = theano.shared(np.float32(0)), theano.shared(np.float32(0))
    product, rate = x.dot(weights), 1 / (count + 10)
    new_total = total + product.sum()
    changed = {weights: weights - rate * x.T.dot(product), count: count + 1, total: new_total}
    function = theano.function([x], [new_total], updates=list(changed.items()))
    stages, first = Stages(function), [each.get_value() for each in changed]
    assert recordable.skip_reason(function) is not None
    assert backend == "opencl" or recordable.skip_reason(stages.middle) is None

    def in_stages(rows):
        values = stages.values_for([rows])
        return stages.after(values, stages.middle(*stages.before(values)))

    def history(step):
        for variable, value in zip(changed, first):
            variable.set_value(value)
        outputs = [step(floats(rows, 3)) for rows in (2, 4, 3)]
        return [*outputs, *(each.get_value() for each in changed)]

    for found, expected in zip(history(in_stages), history(function)):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("backend", [OPENCL, CUDA])
def test_column_sums(backend):
    theano = start(backend)
    x = theano.shared(values := floats(50, 3))
    function = theano.function([], column_sums(x), mode=theano.Mode("cvm", None))
    np.testing.assert_allclose(np.asarray(function()), values.sum(0), rtol=1e-5)
    assert all(map(safe_ops.is_safe, function.maker.fgraph.apply_nodes))
