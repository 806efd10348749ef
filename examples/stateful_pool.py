"""Threads run multi-step queries, each on a private state, over one copy of the weights.

python stateful_pool.py [cuda0 | cpu]
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from threadctx.integrations.theano import FunctionPool, use

use(sys.argv[1] if len(sys.argv) > 1 else "cuda0")

import theano  # noqa: E402
import theano.tensor as tt  # noqa: E402

host_weights = np.random.default_rng(0).random((100, 100_000), dtype="float32")
weights = theano.shared(host_weights)
state, step = theano.shared(np.zeros(100, "float32")), tt.fvector()
pool = FunctionPool(
    [
        theano.function([step], updates={state: state + step}),
        theano.function([], tt.dot(state, weights).mean()),
    ],
    size=4,
    private_streams=True,
)


def score_of(steps: np.ndarray) -> float:
    with pool.session() as (add, score):
        for row in steps:
            add(row)
        return float(score())


queries = np.random.default_rng(1).random((32, 3, 100), dtype="float32")
with ThreadPoolExecutor(4) as threads:
    scores = list(threads.map(score_of, queries))
np.testing.assert_allclose(scores, (queries.sum(axis=1) @ host_weights).mean(axis=1), rtol=1e-3)
print(f"{len(scores)} scores match NumPy's")
