"""A replayed step changes the real variables. These need only sgemm, which the simulator has."""

from collections import Counter

import numpy as np
import pytest
from support import import_theano
from support.placement import floats

from threadctx._libraries.theano.pool.step import Step
from threadctx.integrations.theano import use

pytestmark = pytest.mark.theano


@pytest.mark.any_gpu
@pytest.mark.parametrize("meanwhile", ["nothing", "a new array", "a bad argument"])
def test_it_goes_on_replaying(meanwhile):
    use("cuda0")
    theano, counts = import_theano(), Counter()
    x, weights = theano.tensor.fmatrix(), theano.shared(expected := floats(4, 4))
    step = Step(theano.function([x], [x.dot(weights)], updates={weights: weights.dot(x)}), counts)
    for turn in range(20):
        if turn == 6 and meanwhile == "a new array":
            weights.set_value(weights.type.filter(expected := floats(4, 4, seed=99)), borrow=True)
        if turn == 6 and meanwhile == "a bad argument":
            with pytest.raises(Exception, match="mismatched shapes"):
                step(floats(3, 3))
        matrix = floats(4, 4, seed=turn) / 2
        np.testing.assert_allclose(step(matrix), [matrix @ expected], rtol=1e-4)
        np.testing.assert_allclose(weights.get_value(), expected := expected @ matrix, rtol=1e-4)
    assert counts[None] == (11 if meanwhile == "a new array" else 17), counts
