"""Serving one Keras model, on Theano, from many threads. Importing this imports neither.

Callbacks and generators may call the pool, even when `fit` is inside `updating()`. A session has
the pool's methods for predicting, and its own `reset_states()`.
"""

from threadctx._libraries.keras.model_pool import ModelPool

__all__ = ["ModelPool"]

ModelPool.__module__ = __name__
