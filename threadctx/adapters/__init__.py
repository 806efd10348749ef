"""Making scopes work for a library: subclass `Adapter`, and `register` it."""

from threadctx._scope.adapter import Adapter
from threadctx._scope.registry import register

__all__ = ["Adapter", "register"]

Adapter.__module__ = register.__module__ = __name__
