"""PyCUDA reads only its own context stack, and keys its caches on the wrapper, not the context.

A name such as "cuda0" means the primary context, under the first wrapper of it that we have seen.
A bound daemon thread does not abort the process at exit unless it is inside a PyCUDA call then, and
nor does a child that was forked inside a scope.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from threadctx._driver import cuda_api
from threadctx._libraries.pycuda.freeing import free_in_own_context, keep_for_ever
from threadctx._libraries.pycuda.stack import MirroredStack
from threadctx._patching.import_hook import around_import
from threadctx._patching.patches import is_supported, patch
from threadctx._scope import entries, registry
from threadctx._scope.adapter import Adapter, device_name
from threadctx._scope.contexts import ContextRef, for_context

# Importing one of these makes a context current, unless the thread is in a scope.
AUTOMATIC_CONTEXTS = ("pycuda.autoinit", "pycuda.autoprimaryctx")


def answer_autoinit() -> None:
    def run(name: str, execute: Callable[[], None]) -> None:
        import_module("pycuda.driver")
        registry.built_in("pycuda.driver").import_automatic_context(sys.modules[name], execute)

    for name in AUTOMATIC_CONTEXTS:
        around_import(name, partial(run, name))


class PycudaAdapter(Adapter):
    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._context_class = library.Context
        self._lasting: dict[ContextRef, list[Any]] = {}  # each list has one wrapper
        self._last_seen: ContextRef | None = None
        self.stack = MirroredStack(self._context_class, [None], any_wrapper=False)
        self._forking = threading.local()
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=lambda: self.stack.refill(vars(self._forking).pop("wrappers", [])),
            after_in_child=lambda: keep_for_ever(vars(self._forking).pop("wrappers", [])),
        )
        if sys.modules.keys() & AUTOMATIC_CONTEXTS:
            entries.unbind_first_at_exit()

    def prepare(self) -> None:
        free_in_own_context(self.library, self._wrapper_of)

    def _before_making_workers(self) -> None:
        self.current_device()  # they then share the caller's wrapper, buffers and cached kernels

    def _before_emptying_stack(self) -> None:
        self.stack.clear()  # a thread that ends with entries on PyCUDA's stack aborts the process

    def _wrapper_of(self, handle: int) -> Any:
        chosen = self._lasting.get(for_context(handle))
        return chosen and chosen[0]

    def _before_fork(self) -> None:
        """A child could not pop PyCUDA's stack, and PyCUDA aborts at exit unless that is empty."""
        if entries.is_bound() and cuda_api.initialized_here():
            self._forking.wrappers = self.stack.clear()

    def import_automatic_context(self, module: ModuleType, execute: Callable[[], None]) -> None:
        """In a scope, `pycuda.autoinit` would leave it for a context of its own on GPU 0."""
        if wrapper := is_supported("pycuda") and self._lend_wrapper():
            _answer_with_scopes(module, lambda: self._lend_wrapper() or wrapper, self.library)
        else:
            execute()
            entries.unbind_first_at_exit()

    def _lend_wrapper(self) -> Any:
        return self._context_class.get_current() if entries.is_bound() else None

    def as_target(self, thing: Any) -> ContextRef | None:
        if not isinstance(thing, self._context_class):
            return None
        ref = self._last_seen
        # A pool captures the same wrapper for task after task.
        if ref is None or hash(ref.owner) != hash(thing):
            ref = self._last_seen = for_context(thing.handle, thing)
            self._lasting.setdefault(for_context(thing.handle), [thing])
        return ref

    def current_device(self) -> ContextRef | None:
        wrapper = self._context_class.get_current()
        is_current = wrapper and wrapper.handle == cuda_api.current_context()
        return self.as_target(wrapper) if is_current else None

    def scope_for(self, binding: Any) -> Any:
        ref = binding._ref
        if isinstance(ref.owner, self._context_class):
            return MirroredStack(self._context_class, [ref.owner], any_wrapper=False)
        handle = ref.handle
        assert handle is not None
        context = for_context(handle)
        self.current_device()  # the caller's wrapper is the one to share
        automatic = getattr(sys.modules.get("pycuda.autoprimaryctx"), "__dict__", {}).get("context")
        if automatic is not None and automatic.handle == handle:
            self.as_target(automatic)
        if context not in self._lasting:
            wrapper = self._wrap(context)
            if wrapper is None:
                return None
            self._lasting.setdefault(context, [wrapper])
        renew = partial(self._renew, context) if context.primary else None
        return MirroredStack(self._context_class, self._lasting[context], True, renew)

    def _renew(self, context: ContextRef) -> Any:
        wrapper = self._lasting[context][0] = self._wrap(context)
        return wrapper

    def _wrap(self, context: ContextRef) -> Any:
        if context.primary:
            wrapper = self.library.Device(context.index).retain_primary_context()
        else:
            wrapper = self._attach(context)
        if wrapper is not None:
            # Its destructor would push and release the context, which may be gone by then.
            keep_for_ever(wrapper)
        return wrapper

    def _attach(self, context: ContextRef) -> Any:
        """Wrap a private context that another library made. Green contexts cannot be."""
        cuda_api.push_context(context.handle or 0)
        try:
            wrapper = self._context_class.attach()
        except self.library.Error:
            cuda_api.pop_context()
            return None
        self._context_class.pop()
        if self._context_class.get_current() is not None:
            cuda_api.pop_context()  # PyCUDA has pushed its previous context in place of ours
        return wrapper

    def describe(self) -> str:
        wrapper = self._context_class.get_current()
        return device_name(for_context(wrapper.handle).index if wrapper else None)


@patch("pycuda", "autoinit, autoprimaryctx")
def _answer_with_scopes(module: ModuleType, context: Callable[[], Any], library: Any) -> None:
    """First imported inside a scope, they give that scope's context.

    This replaces the module's body, which would run once although each thread has its own GPU.
    """

    def attribute(name: str) -> Any:
        if name == "context":
            return context()
        if name == "device":
            return library.Device(for_context(context().handle).index)
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    vars(module).update(__getattr__=attribute, __all__=["context", "cuda", "device"], cuda=library)
