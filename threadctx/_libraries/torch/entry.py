"""What a ModelPool is given: a module, one of its methods, or a compiled module."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from types import MethodType
from typing import Any

import torch

from threadctx._errors import ThreadCtxError

OWN_GRAPHS = (
    "Part of this model is compiled with torch.compile's CUDA graphs, as in "
    "mode='reduce-overhead', which give wrong answers from threads. Leave that mode out, and give "
    "replay=True."
)


class Entry:
    """`module` is the original one, which is on the device `home`."""

    def __init__(self, model: Any) -> None:
        self._method = model.__func__ if isinstance(model, MethodType) else None
        given = model.__self__ if self._method else model
        self.module = dict(given._modules.items()).get("_orig_mod", given)
        self._compiled = None if self._method or not _compiled_parts(given) else given
        self._has_own_graphs = self._compiled is not None and _has_own_graphs(given)
        inner = [each for each in self.module.modules() if each is not self._compiled]
        if any(map(_has_own_graphs, inner)):
            raise ThreadCtxError(OWN_GRAPHS)
        self.home = _home_of(self.module)

    def functions(self, module: Any) -> tuple[Callable[..., Any], Any, Callable[..., Any]]:
        """For the module or a copy: its plain code, its fused code or None, and the user's call."""
        if self._method:
            return (plain := MethodType(self._method, module)), None, plain
        if self._compiled is None:
            return module, None, module
        plain = module._call_impl if self._compiled is self.module else module
        if self._has_own_graphs:  # ours take their place
            return plain, torch.compile(plain), plain
        compiler = vars(self._compiled).get("dynamo_ctx", torch.compile)
        fused = self._compiled if module is self.module else compiler(plain)
        return plain, fused, fused


def _home_of(module: Any) -> Any:
    found = {tensor.device for tensor in chain(module.parameters(), module.buffers())}
    gpus = found - {torch.device("cpu")}
    if len(gpus) > 1 or any(device.type != "cuda" for device in gpus):
        raise ThreadCtxError(
            f"ModelPool serves a model that is on one GPU or on the CPU, and this one is on "
            f"{', '.join(sorted(map(str, found)))}. Move it, or serve it with ReplicaPool."
        )
    return gpus.pop() if gpus else torch.device("cpu")


def _compiled_parts(module: Any) -> list[Any]:
    """What torch.compile has made of this very module."""
    parts = map(vars(module).get, ("forward", "_compiled_call_impl"))
    return [part for part in parts if hasattr(part, "get_compiler_config")]


def _has_own_graphs(module: Any) -> bool:
    configs = (part.get_compiler_config() or {} for part in _compiled_parts(module))
    return any(config.get("triton.cudagraphs") for config in configs)
