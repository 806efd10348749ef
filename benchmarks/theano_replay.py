"""Replayed pools beside the bare function and Keras. MODELS=lstm,cnn chooses some of the models."""

from __future__ import annotations

import gc
import os
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from measure import interleave, target
from serving import print_latency, rate
from theano_pools import in_session, narrow_model, query
from theano_setup import floats, start

from threadctx.integrations.keras import ModelPool
from threadctx.integrations.theano import FunctionPool

COPIES, ROUNDS = 8, 3
# Over the bare function on 1 and 8 threads, and over Keras's predict on 8.
TARGETS = {
    "mlp": (2, 3, 5),
    "lstm": (5, 30, 20),
    "cnn": (4, 15, 20),
    "lstm+": (None, None, 20),
    "cnn+": (None, None, 20),
}


def build(name: str) -> Any:
    """A plus adds Dropout and BatchNormalization, and to the LSTM an Embedding."""
    from keras import Sequential, layers

    stack = {
        "mlp": [layers.Dense(256, activation="tanh", input_shape=(64,))],
        "lstm": [layers.LSTM(128, input_shape=(50, 32))],
        "masked": [layers.Embedding(1000, 32, mask_zero=True), layers.LSTM(128)],
        "lstm+": [layers.Embedding(1000, 32, input_length=50), layers.LSTM(128)],
    }.get(name) or [
        layers.Conv2D(32, 3, activation="relu", input_shape=(28, 28, 1)),
        layers.Conv2D(64, 3, activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(128, activation="relu"),
    ]
    if name.endswith("+"):
        stack += [layers.BatchNormalization(), layers.Dropout(0.5)]
    for seed, layer in enumerate(stack := [*stack, layers.Dense(10, activation="softmax")]):
        for kind in (
            "kernel",
            "recurrent",
            "embeddings",
        ):  # Keras would compile a function for each
            setattr(
                getattr(layer, "cell", layer), f"{kind}_initializer", partial(small_numbers, seed)
            )
    return Sequential(stack)


def small_numbers(seed: int, shape: tuple[int, ...], dtype: object = None) -> np.ndarray:
    return np.random.default_rng(seed).normal(0, 0.05, shape)


def requests_for(model: Any, rows: int) -> list[np.ndarray]:
    scale = getattr(model.layers[0], "input_dim", 1) - 0.01
    return list(floats(4, rows, *model.input_shape[1:]) * np.float32(scale))


def warm(call: Any, reference: Any, requests: list[Any], threads: int = COPIES) -> None:
    for _ in range(3):
        rate([call] * threads, requests)
    for request in requests:
        np.testing.assert_allclose(call(request), reference(request), rtol=1e-5)


def measure_model(theano: Any, name: str) -> None:
    model, context = build(name), theano.gpuarray.get_context(None)
    requests, (one, eight, keras) = requests_for(model, 1), TARGETS[name]
    model.predict(requests[0])
    while gc.collect():  # earlier pools and their contexts go in several steps
        pass
    free = context.free_gmem
    served = ModelPool(model, COPIES, replay=True)
    warm(served.predict, model.predict, requests)
    assert served.stats()["replayed"], served.stats()
    print(f"  {(free - context.free_gmem) / COPIES / 1e6:.0f} MB for each copy")
    cases = {"model.predict": [model.predict], "ModelPool, 8 threads": [served.predict] * 8}
    if one:
        bare = theano.function([model.input], model.output)
        pool = FunctionPool(bare, COPIES, replay=True)
        warm(pool, bare, requests)
        cases |= {
            "bare function": [bare],
            "replay, 1 thread": [pool],
            "replay, 8 threads": [pool] * 8,
        }
    timings = {case: partial(rate, callers, requests) for case, callers in cases.items()}
    rates = {case: figure.median for case, figure in interleave(timings, "/s", ROUNDS).items()}
    target(
        "ModelPool / Keras", rates["ModelPool, 8 threads"] / rates["model.predict"], at_least=keras
    )
    if not one:
        return
    for case, least in (("replay, 1 thread", one), ("replay, 8 threads", eight)):
        target(f"{case} / bare", rates[case] / rates["bare function"], at_least=least)
    for case in ("bare function", "replay, 1 thread", "replay, 8 threads"):
        print_latency(case, cases[case], requests)
    for rows in (32, 256):
        batches = requests_for(model, rows)
        warm(pool, bare, batches, threads=1)
        ways = {"bare": bare, "replay": pool}
        timings = {f"{way}, batch {rows}": partial(rate, [f], batches) for way, f in ways.items()}
        plain, replayed = interleave(timings, "/s", ROUNDS).values()
        target(f"replay / bare, batch {rows}", replayed.median / plain.median, at_least=1)


def measure_batching(name: str) -> None:
    """`masked` is an LSTM over sentences of 3 to 64 words."""
    model = build(name)
    requests = (
        requests_for(model, 1) if name != "masked" else [floats(1, n) * 999 for n in range(3, 65)]
    )
    least = {"lstm": (40, 100), "cnn": (40,), "masked": (10, 10)}[name]
    model.predict(requests[0])
    with ModelPool(model, COPIES, replay=True, max_batch_size=64) as pool:
        if name == "masked":
            while pool.stats()["replayed"] < 20_000:
                rate([pool.predict] * 8, requests, 1)
        else:
            pool.warm_up(requests[0])
        for request, answer in zip(requests, pool.map(requests)):
            np.testing.assert_allclose(answer, model.predict(request), rtol=1e-4)
        cases = {"model.predict": [model.predict]}
        cases |= {f"with batching, {n} callers": [pool.predict] * n for n in (8, 64)}
        timings = {case: partial(rate, callers, requests, 0.3) for case, callers in cases.items()}
        plain, few, many = (figure.median for figure in interleave(timings, "/s", ROUNDS).values())
        target("8 callers / Keras", few / plain, at_least=least[0])
        if len(least) > 1:  # the CNN is so quick that 64 callers measure only their own waking
            target("64 callers / Keras", many / plain, at_least=least[1])
            target("64 callers / 8", many / few, at_least=0.8)
        for case in list(cases)[1:]:
            print_latency(case, cases[case], requests)
        print(f"  {pool.stats()}")


def measure_narrow() -> None:
    functions, requests = narrow_model(), list(floats(4, 100))
    pool = FunctionPool(functions, 16, replay=True)
    bare, replayed = partial(query, functions), partial(in_session, pool)
    warm(replayed, bare, requests, threads=16)
    least = {1: 1, 8: 5.5, 16: 10}
    timed = partial(rate, requests=requests, seconds=0.5)  # the threads take 10 ms to stop
    cases = {"bare function": partial(timed, [bare])}
    cases |= {f"replay, {n} threads": partial(timed, [replayed] * n) for n in least}
    plain, *others = interleave(cases, "/s", ROUNDS).values()
    for (threads, bound), figure in zip(least.items(), others):
        target(f"{threads} threads / bare", figure.median / plain.median, at_least=bound)
    print_latency("replay, 8 threads", [replayed] * 8, requests)
    with ExitStack() as stack:  # what the GPU itself can do, with no session to open
        scores = [stack.enter_context(pool.session())[-1] for _ in range(16)]
        callers = [lambda request, score=score: score() for score in scores]
        interleave({"its long call alone, 16 threads": partial(timed, callers)}, "/s", 3)


def main() -> None:
    theano = start(cudnn=True)
    print(f"  cuDNN {theano.gpuarray.dnn.version(raises=False)}")
    for name in os.environ.get("MODELS", ",".join([*TARGETS, "masked", "narrow"])).split(","):
        print(f" {name}:", flush=True)
        if name in TARGETS:
            measure_model(theano, name)
        if name in ("lstm", "cnn", "masked"):
            measure_batching(name)
        if name == "narrow":
            measure_narrow()
