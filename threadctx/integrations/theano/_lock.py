"""Theano's compiler changes global settings as it works, so only one thread may run it."""

from threadctx._fork_safe_lock import ForkSafeLock

compile_lock = ForkSafeLock()
