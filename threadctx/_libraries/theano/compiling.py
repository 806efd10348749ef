"""Theano's compiler changes global settings as it works, so only one thread may run it."""

from __future__ import annotations

import functools
import sys
from typing import Any

from threadctx._libraries.theano.flags import localize_changes
from threadctx._libraries.theano.locking import AccessLock, WithAccess
from threadctx._patching.patches import patch, replace
from threadctx._scope import registry


class CompileLock(AccessLock):
    """Building and compiling hold it. Hold it yourself to keep several steps together.

    For example:

        with compile_lock:
            np.random.seed(1)
            model = build()
    """

    def prepare(self) -> None:
        registry.prepare()  # compiling makes kernels and folds constants, perhaps unbound


compile_lock = CompileLock()


def hold_lock_in(owner: Any, name: str) -> None:
    original = getattr(owner, name)
    replace(
        owner, name, functools.update_wrapper(WithAccess(original, compile_lock.access), original)
    )


@patch("theano", "building and compiling", essential=True)
def guard_compiler() -> None:
    """They hold `compile_lock`, and `change_flags` applies to its own thread."""
    from theano.sandbox import rng_mrg

    localize_changes()
    functions = sys.modules["theano.compile.function_module"]
    hold_lock_in(functions, "orig_function")
    hold_lock_in(functions.FunctionMaker, "__init__")
    hold_lock_in(functions.FunctionMaker, "create")
    hold_lock_in(sys.modules["theano.gof.cmodule"].ModuleCache, "module_from_key")
    # These read the settings that the compiler changes, and change some themselves.
    hold_lock_in(sys.modules["theano.gof.op"].PureOp, "__call__")
    hold_lock_in(sys.modules["theano.tensor.elemwise"].Elemwise, "make_node")
    # These fill the storage of one global function by hand.
    hold_lock_in(rng_mrg, "multMatVect")
    hold_lock_in(rng_mrg.MRG_RandomStreams, "get_substream_rstates")
