"""Texts for the examples that embed them, and the vectors that they should give."""

import functools
import itertools

import numpy as np

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WORDS = (
    ["Cats", "The old sailors", "Some children", "Zoë and I"],
    ["like", "never saw", "paint", "are thinking about"],
    ["rain", "red boats", "the moon", "a very long road"],
    ["", " today", " in Lisbon", ", or so they say"],
)
TEXTS = ["{} {} {}{}.".format(*words) for words in itertools.product(*_WORDS)]


@functools.cache
def _reference():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu")


def expected(texts):
    return _reference().encode(texts)


def assert_close(found, wanted):
    assert np.shape(found) == np.shape(wanted)
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@functools.cache
def model_folder():
    """Workers load the model from here, so that they need no network."""
    from huggingface_hub import try_to_load_from_cache

    _reference()
    return try_to_load_from_cache(MODEL, "config.json").removesuffix("/config.json")
