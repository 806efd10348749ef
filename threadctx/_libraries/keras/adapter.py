"""Keras 2 needs help on Theano, and Keras 3 on PyTorch.

On TensorFlow and JAX, `keras.device` is the back end's own scope, which has an adapter.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from threadctx._patching.patches import is_supported
from threadctx._scope.adapter import Adapter


class KerasAdapter(Adapter):
    follows_context = True

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._has_scopes = hasattr(library, "device")

    def prepare(self) -> None:
        on_theano = "theano" in sys.modules and self.library.backend.backend() == "theano"
        if on_theano and is_supported("keras") and is_supported("theano"):
            from threadctx._libraries.keras import building, running

            building.guard_building()
            building.localize_state()
            running.guard_batches()
            running.share_updates_with_generators()

    def _is_on_torch_gpus(self) -> bool:
        if not self._has_scopes or self.library.backend.backend() != "torch":
            return False
        default = os.environ.get("KERAS_TORCH_DEVICE")
        return default.startswith("cuda") if default else sys.modules["torch"].cuda.is_available()

    def scope(self, device: Any) -> Any:
        return self.library.device(device if device == "cpu" else f"gpu:{device}")

    def scope_for(self, binding: Any) -> Any:
        return super().scope_for(binding) if self._is_on_torch_gpus() else None

    def current_device(self) -> int | str | None:
        """Only the PyTorch back end sets this attribute, and Keras has no public way to read it."""
        state = sys.modules.get("keras.src.backend.common.global_state")
        chosen = state.get_global_attribute("torch_device") if state else None
        kind, _, number = (chosen or "").partition(":")
        return "cpu" if kind == "cpu" else int(number) if kind == "cuda" and number else None

    def describe(self) -> None:
        return None
