"""Replayed training beside `model.fit`, with Adam. MODELS=lstm,cnn chooses some of the models."""

from __future__ import annotations

import os
from functools import partial

import numpy as np
from measure import interleave, per_second, target
from theano_replay import build
from theano_setup import floats, start

from threadctx.integrations.keras import ModelPool

BATCH, STEPS, ROUNDS = 32, 50, 3
TARGETS = {"mlp": 2, "cnn": 2, "lstm": 4}


def measure_model(name: str) -> None:
    model = build(name)
    model.compile("adam", "categorical_crossentropy", metrics=["accuracy"])
    x = floats(BATCH * STEPS, *model.input_shape[1:])
    y = np.eye(10, dtype="float32")[np.arange(len(x)) % 10]
    with ModelPool(model, 1, replay=True) as pool:
        epochs = {
            way: partial(per_second, STEPS, partial(subject.fit, x, y, BATCH, verbose=0))
            for way, subject in {"model.fit": model, "ModelPool.fit": pool}.items()
        }
        plain, replayed = interleave(epochs, "steps/s", ROUNDS).values()
        target("ModelPool / Keras", replayed.median / plain.median, at_least=TARGETS[name])
        print(f"  {pool.stats()}")


def main() -> None:
    start(cudnn=True)
    for name in os.environ.get("MODELS", ",".join(TARGETS)).split(","):
        print(f" {name}:", flush=True)
        measure_model(name)
