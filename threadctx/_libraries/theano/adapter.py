"""Theano needs no hook in a scope. Once prepared, it asks the scope where new things go."""

from __future__ import annotations

import sys
from typing import Any

from threadctx._libraries.theano import (
    compiling,
    cudnn,
    functions,
    names,
    ops,
    pickling,
    placement,
    sharing,
    snapshots,
)
from threadctx._libraries.theano.graphs import contexts, parse_contexts
from threadctx._patching.patches import is_supported
from threadctx._scope.adapter import Adapter


class TheanoAdapter(Adapter):
    follows_context = True

    def as_target(self, name: Any) -> Any:
        if not isinstance(name, str):
            return None
        named = dict(contexts())
        if named:  # Theano forgets to register a device's second name
            started = sys.modules["theano.gpuarray"].init_dev.devmap
            for alias, device in parse_contexts(self.library.config.contexts).items():
                named.setdefault(alias, started.get(device))
        alike = [context for key, context in named.items() if key and key.lower() == name.lower()]
        return named.get(name) or (alike[0] if len(alike) == 1 else None)

    def describe(self) -> str:
        named = list(contexts().items())
        listed = (f"{name or 'default'}: {sharing.describe(context)}" for name, context in named)
        return ", ".join(listed) or "cpu"

    def prepare(self) -> None:
        if is_supported("theano"):
            functions.guard_values(self.library.compile.SharedVariable)
            functions.guard_values(self.library.gof.Container)
            compiling.guard_compiler()
            functions.guard_calls()
            snapshots.read_whole_steps()

    def _after_claim(self, binding: Any) -> None:
        """A worker imports Theano before it claims, and its parent's guard kept that on the CPU."""
        config = self.library.config
        wants_gpu = (config.init_gpu_device or config.device).startswith("cuda")
        if wants_gpu and binding.device is not None and not contexts():
            from threadctx._libraries.theano.startup import use

            use(binding)


class BackEndAdapter(Adapter):
    """For theano.gpuarray, which may be imported long after Theano."""

    follows_context = True

    def prepare(self) -> None:
        if is_supported("theano") and self.library.pygpu is not None:
            functions.guard_values(self.library.GpuArraySharedVariable)
            names.install_registry()
            placement.place_work()
            ops.mend_ops()
            pickling.place_unpickled()
            cudnn.adapt_ops()

    def describe(self) -> None:
        return None
