"""The compiled scope, its targets, and adapters."""

from threadctx._scope.scope import Binding, gpu_context

__all__ = ["Binding", "gpu_context"]  # version 0.1.0's pickles name these here
