"""A training process on the first GPU starts validation on the last, which may be the same one."""

import subprocess
import sys
import tempfile

import numpy as np

from threadctx import child_env, devices
from threadctx.integrations.theano import use

INPUTS = np.random.default_rng(0).random((256, 4), dtype="float32")
LABELS = INPUTS @ np.array([1, 2, 3, 4], "float32")


def train() -> None:
    use("cuda0")
    import theano

    weights = theano.shared(np.zeros(4, "float32"))
    loss = ((theano.dot(INPUTS, weights) - LABELS) ** 2).mean()
    step = theano.function([], updates={weights: weights - theano.grad(loss, weights) / 4})
    for _ in range(500):
        step()
    with tempfile.NamedTemporaryFile(suffix=".npy") as checkpoint:
        np.save(checkpoint.name, weights.get_value())
        command = [sys.executable, __file__, checkpoint.name]
        subprocess.run(command, env=child_env(devices()[-1]), check=True)


def validate(checkpoint: str) -> None:
    import theano  # child_env has pointed it at cuda0

    weights = theano.shared(np.load(checkpoint))
    error = abs(theano.dot(INPUTS, weights) - LABELS).max().eval()
    print(f"Validated with a {type(weights).__name__}: the largest error is {error:.2f}")


if __name__ == "__main__":
    validate(sys.argv[1]) if len(sys.argv) > 1 else train()
