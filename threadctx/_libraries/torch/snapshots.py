"""Finds all that a module's Python code can read, and puts a guard on it."""

from __future__ import annotations

import dis
import enum
import functools
import gc
import logging
import random
import threading
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from threadctx._libraries.torch.guards import Guards

Code = Mapping[types.CodeType, dict[str, Any]]  # the code that has run, with its globals

_MAX_OBJECTS, _MAX_HOST_BYTES = 200_000, 4 << 20
# In a tensor's C++ object, these bytes hold its storage, sizes, strides, offset, dtype and device.
_HEADER_START, _HEADER_SIZE = 16, 160
_ADDRESS_START, _ADDRESS_SIZE = 16, 8  # in a storage's, these hold the address of its data
_HEAP_TYPE = 1 << 9
_CONSTANTS = frozenset((type(None), bool, int, float, complex, str, bytes, frozenset, torch.dtype))
_IGNORED = (enum.Enum, logging.Logger, types.CodeType)
# Their classes hold nothing of a model's.
_PLUMBING = frozenset(
    (
        "abc",
        "builtins",
        "collections",
        "contextlib",
        "numpy",
        "os",
        "threadctx",
        "threading",
        "typing",
    )
)
_SETTINGS = (
    *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "deterministic_algorithms"),
    *("flash_sdp_enabled", "mem_efficient_sdp_enabled", "math_sdp_enabled", "cudnn_sdp_enabled"),
    *("math_sdp_allow_fp16_bf16_reduction", "cublas_allow_fp16_accumulation"),
    *(f"cublas_allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")),
)


class Snapshot:
    """`effects` says why the module does more than compute, and `blind_spot` why a change might
    go unseen. With `for_replay` it also guards PyTorch's settings. It guards the values in host
    arrays, other than those that `is_weight` picks out.
    """

    def __init__(
        self, module: Any, code: Code, is_weight: Callable[[Any], bool], *, for_replay: bool
    ) -> None:
        self._guards, self._code, self._is_weight = Guards(), code, is_weight
        self.first_change = self._guards.first_change
        self.effects: str | None = None
        self.blind_spot: str | None = None
        self.is_training = self.is_compiled = False
        self.tensors: list[Any] = []
        self.devices: list[Any] = []
        self._generators: list[Callable[[], object]] = []
        self._storages: list[Any] = []  # so that no other can take the address of one
        self._host_bytes = 0
        self._seen: dict[int, object] = {}
        self._pinned: set[tuple[int, str]] = set()
        self._unvisited: deque[tuple[str, Any]] = deque([("model", module)])
        self._walk()
        for each, names in code.items():
            self._pin(names, _globals_of(each), each.co_names, "")
        self._walk()
        hooks = torch.nn.modules.module
        if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
            self.effects = "a global forward hook is registered"
        if for_replay:
            for setting in _settings():
                self._guards.add_probe("a setting of PyTorch's", setting)

    def random_state(self) -> list[object]:
        """Of the generators on the host that the module can reach."""
        return [read() for read in self._generators]

    def _walk(self) -> None:
        while self._unvisited:
            name, value = self._unvisited.popleft()
            if type(value) in _CONSTANTS or id(value) in self._seen:
                continue
            if len(self._seen) > _MAX_OBJECTS:
                self.blind_spot = f"it holds too many Python objects to guard, as in {name}"
                self._unvisited.clear()
            else:
                self._seen[id(value)] = value
                self._unvisited.extend(self._visit(name, value))

    def _pin(
        self, names: dict[str, Any], keys: Collection[str], attributes: Collection[str], path: str
    ) -> None:
        """Of a Python module, only what the code names matters."""
        for key in keys:
            value = names.get(key)
            if (id(names), key) not in self._pinned:
                self._pinned.add((id(names), key))
                self._guards.add_entry(path + key, names, key)
                self._unvisited.append((path + key, value))
            if isinstance(value, types.ModuleType) and key != "sys" and path.count(".") < 4:
                inner = vars(value)
                self._pin(inner, inner.keys() & attributes, attributes, f"{path}{key}.")

    def _visit(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind, guards = type(value), self._guards
        if issubclass(kind, torch.Tensor):
            self._guard_tensor(name, value)
        elif issubclass(kind, np.ndarray):
            self._guard_array(name, value)
        elif kind is torch.device:
            self.devices.append(value)
        elif issubclass(kind, type):
            yield from self._visit_class(value)
        elif issubclass(kind, (random.Random, np.random.RandomState, np.random.Generator)):
            self._generators.append(partial(_state_of, value))
        elif kind is types.FunctionType:
            yield from self._visit_function(name, value)
        elif issubclass(kind, types.ModuleType):
            if name.startswith("model"):  # held in an attribute, so any code may read it
                used = {each for code in self._code for each in code.co_names}
                self._pin(vars(value), vars(value).keys() & used, used, f"{name}.")
        elif issubclass(
            kind,
            (
                types.MethodType,
                types.BuiltinMethodType,
                property,
                partial,
                classmethod,
                staticmethod,
            ),
        ):
            parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
            yield from ((name, getattr(value, part, None)) for part in parts)
        elif issubclass(kind, threading.local):
            self.blind_spot = f"{name} differs between threads"
        elif hasattr(kind, "__next__"):
            self.effects = f"{name} is an iterator"
        elif issubclass(kind, (set, bytearray)):
            guards.add_set(name, value)
        elif not issubclass(kind, _IGNORED) and not kind.__module__.startswith("threadctx"):
            yield from self._visit_container(name, value)
            yield from self._visit_instance(name, value)

    def _visit_container(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, dict):
            self._guards.add_dict(name, value)
            yield from ((f"{name}.{key}", each) for key, each in list(dict.items(value)))
        elif issubclass(kind, (list, tuple, deque)):
            if issubclass(kind, list):
                self._guards.add_list(name, value)
            elif issubclass(kind, deque):
                self._guards.add_probe(name, partial(_identities, value))
            yield from ((f"{name}[{at}]", each) for at, each in enumerate(list(value)))

    def _visit_instance(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            yield from self._visit_module(name, value)
        elif kind.__module__.startswith(("torch._", "torch.jit")):
            return
        if kind.__module__ in ("builtins", "typing", "collections", "threading"):
            return
        if kind.__flags__ & _HEAP_TYPE and not kind.__module__.startswith("pybind11"):
            self._guards.add_type(name, value)
            yield name, kind
        if kind.__dictoffset__:
            yield name, object.__getattribute__(value, "__dict__")
        for base in kind.__mro__:
            members = vars(base).values() if "__slots__" in vars(base) else ()
            for member in members:
                if type(member) is types.MemberDescriptorType:
                    path = f"{name}.{member.__name__}"
                    yield path, self._guards.add_attribute(path, value, member.__name__)

    def _visit_module(self, name: str, module: Any) -> Iterator[tuple[str, Any]]:
        name = name.replace("._modules", "")
        self.is_training |= module.training
        if module._forward_hooks or module._forward_pre_hooks:
            self.effects = f"{name} has a forward hook"
        if isinstance(module, torch.jit.ScriptModule):
            self.blind_spot = f"{name} is TorchScript"
            yield from ((name, each) for each in (*module.parameters(), *module.buffers()))
        if compiled_parts(module):
            self.is_compiled, self.blind_spot = True, f"{name} is compiled by torch.compile"

    def _visit_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        for base in kind.__mro__:
            home = str(base.__module__).partition(".")[0]
            if base.__flags__ & _HEAP_TYPE and home not in _PLUMBING:
                members = gc.get_referents(vars(base))[0]
                if id(members) in self._seen:
                    continue
                self._seen[id(members)] = members
                self._guards.add_dict(base.__name__, members)
                for key, member in list(members.items()) if home != "torch" else ():
                    if not key.startswith("__") or callable(member):
                        yield f"{base.__name__}.{key}", member

    def _visit_function(self, name: str, function: Any) -> Iterator[tuple[str, Any]]:
        if function.__code__ not in self._code:
            return
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            yield variable, self._guards.add_attribute(variable, cell, "cell_contents")
        yield from ((name, part) for part in (function.__defaults__, function.__kwdefaults__))
        if not str(function.__module__).startswith(("torch.", "transformers.")):
            yield name, vars(function)

    def _guard_tensor(self, name: str, tensor: Any) -> None:
        self.tensors.append(tensor)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.layout != torch.strided or tensor.is_nested or tensor.dim() > 5:
            self.blind_spot = f"{name} is a kind of tensor that cannot be guarded"
            return
        self._storages.append(storage := tensor.untyped_storage())
        _guard_headers(self._guards, name, tensor)
        if tensor.is_cpu or not sees_tensor_headers():
            self._guards.add_probe(name, tensor.data_ptr)
        if tensor.is_cpu and not self._is_weight(tensor) and self._has_room(name, storage.nbytes()):
            self._guards.add_probe(name, storage.nbytes)
            self._guards.add_memory(name, storage.data_ptr(), storage.nbytes())

    def _guard_array(self, name: str, array: Any) -> None:
        if self._has_room(name, array.nbytes):
            self._guards.add_probe(name, lambda: (array.shape, array.dtype, array.tobytes()))

    def _has_room(self, name: str, size: int) -> bool:
        if self._host_bytes + size > _MAX_HOST_BYTES:
            self.blind_spot = f"{name} is too large an array on the host to compare on each call"
            return False
        self._host_bytes += size
        return True


def _guard_headers(guards: Guards, name: str, tensor: Any) -> None:
    guards.add_memory(name, tensor._cdata + _HEADER_START, _HEADER_SIZE)
    guards.add_memory(name, tensor.untyped_storage()._cdata + _ADDRESS_START, _ADDRESS_SIZE)


def compiled_parts(module: Any) -> list[Any]:
    """What torch.compile has made of this very module, if anything."""
    held = vars(module)
    parts = (held.get("forward"), held.get("_compiled_call_impl"), type(module).forward)
    return [part for part in parts if hasattr(part, "get_compiler_config")]


def _identities(items: Any) -> list[int]:
    return list(map(id, items))


def _state_of(generator: Any) -> object:
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return generator.getstate()
    return repr(
        generator.bit_generator.state
        if hasattr(generator, "bit_generator")
        else generator.get_state()
    )


@functools.lru_cache(4096)
def _globals_of(code: types.CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if "GLOBAL" in step.opname)


@functools.cache
def _settings() -> list[Callable[[], object]]:
    compiled = torch._C
    getters = (getattr(compiled, f"_get_{name}", None) for name in _SETTINGS)
    found = [torch.get_default_dtype, *filter(None, getters)]
    if precision := getattr(compiled, "_get_fp32_precision_getter", None):
        return found + [partial(precision, "cuda", op) for op in ("matmul", "conv", "rnn")]
    return [*found, compiled._get_cublas_allow_tf32, compiled._get_cudnn_allow_tf32]


@functools.cache
def sees_tensor_headers() -> bool:
    """Whether this version of PyTorch keeps a tensor's layout where the guards look for it."""
    changes: Any = (
        lambda t: t.t(),
        lambda t: t[:1],
        lambda t: t.view(torch.int32),
        lambda t: t.resize_(64).resize_(2, 2),  # the same storage, at another address
    )
    for change in changes:
        tensor, guards = torch.zeros(2, 2, dtype=torch.float32, device="cpu"), Guards()
        _guard_headers(guards, "header", tensor)
        tensor.data = change(tensor)
        if guards.first_change() is None:
            return False
    return True
