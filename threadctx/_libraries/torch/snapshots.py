"""Finds all that a module's Python code can read, and puts a guard on it."""

from __future__ import annotations

import dis
import enum
import functools
import gc
import logging
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, MappingView
from functools import partial
from typing import Any

import torch

from threadctx._libraries.torch.guards import Guards
from threadctx._libraries.torch.pure_code import (
    HEAP_TYPE,
    is_known_function,
    is_known_type,
    is_trusted,
)

Code = Mapping[types.CodeType, dict[str, Any]]  # the code that has run, with its globals

_MAX_OBJECTS, _MAX_HOST_BYTES = 200_000, 4 << 20
# In a tensor's C++ object, these bytes hold its storage, sizes, strides, offset, dtype and device.
_HEADER_START, _HEADER_SIZE = 16, 160
_ADDRESS_START, _ADDRESS_SIZE = 16, 8  # in a storage's, these hold the address of its data
_CONSTANTS = frozenset((type(None), bool, int, float, complex, str, bytes, frozenset, torch.dtype))
_IGNORED = (enum.Enum, logging.Logger, types.CodeType)
_SHARED = ("threadctx", "threading", "_thread", "_contextvars")  # the homes of locks and the like
_VIEWS = (memoryview, MappingView)
_WRAPPERS = (types.MethodType, property, partial, classmethod, staticmethod)
_CACHED = type(functools.cache(id))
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
    """`blind_spot` says why a change might go unseen, in something that the code names.

    It guards the values in host arrays, other than in the tensors that `is_weight` picks out.
    """

    def __init__(self, module: Any, code: Code, is_weight: Callable[[Any], bool]) -> None:
        self.guards, self._code, self._is_weight = Guards(), code, is_weight
        self.blind_spot: str | None = None
        self.tensors: list[Any] = []
        self.devices: list[Any] = []
        self.functions: list[Any] = []
        self.opaque: list[Any] = []  # the objects that it has not looked into
        self.locals: list[threading.local] = []
        self._generators: list[Callable[[], object]] = []
        self._storages: list[Any] = []  # so that no other can take the address of one
        self._host_bytes, self._is_named = 0, True
        self._names = {name for each in code for name in _names_in(each)}
        self._seen: dict[int, object] = {}
        self._pinned: set[tuple[int, str]] = set()
        self._unvisited: deque[tuple[str, Any]] = deque([("model", module)])
        self._unnamed: deque[tuple[str, Any]] = deque()
        self._walk()
        for each, names in code.items():
            self._pin(names, _operands(each, "GLOBAL"), _names_in(each), "")
            self._unvisited.extend(_imported_by(each, names))
        self._walk()
        self._is_named, self._unvisited = False, self._unnamed
        self._walk()
        for setting in _settings():
            self.guards.add_probe("a setting of PyTorch's", setting)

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

    def _cannot_see(self, reason: str) -> None:
        self.blind_spot = reason if self._is_named else self.blind_spot

    def _pin(
        self, names: dict[str, Any], keys: Collection[str], attributes: Collection[str], path: str
    ) -> None:
        """Of a Python module, only what the code names matters."""
        for key in keys:
            value = names.get(key)
            if (id(names), key) not in self._pinned:
                self._pinned.add((id(names), key))
                self.guards.add_entry(path + key, names, key)
                self._unvisited.append((path + key, value))
            if isinstance(value, types.ModuleType) and key != "sys" and path.count(".") < 4:
                inner = vars(value)
                self._pin(inner, inner.keys() & attributes, attributes, f"{path}{key}.")

    def _visit(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind: Any = type(value)
        numpy = sys.modules.get("numpy")
        if issubclass(kind, torch.Tensor):
            self._guard_tensor(name, value)
            yield from self._visit_attributes(name, vars(value))
        elif numpy and issubclass(kind, numpy.ndarray):
            self._guard_array(name, value)
        elif kind is torch.device:
            self.devices.append(value)
        elif issubclass(kind, type):
            yield from self._visit_class(value)
        elif issubclass(kind, random.Random) or kind.__module__.startswith("numpy.random"):
            self._generators.append(partial(_state_of, value))
        elif issubclass(kind, types.ModuleType):
            self.opaque.append(value)
            if name.startswith("model") or not is_trusted(value.__name__):  # any code may read it
                self._pin(vars(value), vars(value).keys() & self._names, self._names, f"{name}.")
        elif issubclass(kind, (set, bytearray)):
            self.guards.add_set(name, value)
            yield from ((name, each) for each in (list(value) if kind is not bytearray else ()))
        elif issubclass(kind, threading.local):
            self.opaque.append(value)
            if self._is_named and not is_trusted(kind.__module__):
                self.locals.append(value)
                self.blind_spot = f"{name} differs between threads"
        elif issubclass(kind, _IGNORED) or kind.__module__.startswith(_SHARED):
            self.opaque.append(value)
            if kind is threading.Event:
                self.guards.add_probe(name, value.is_set)
        elif kind in (types.MappingProxyType, types.MethodWrapperType) or kind is weakref.ref:
            held = [value()] if kind is weakref.ref else gc.get_referents(value)
            yield from ((name, each) for each in held)
        elif (inner := self._inside_callable(name, value)) is not None:
            yield from inner
        elif hasattr(kind, "__next__") or issubclass(kind, _VIEWS) or not is_known_type(kind):
            self.opaque.append(value)
            self._cannot_see(f"the pool cannot see into {name}, which is a {kind.__name__}")
        else:
            yield from self._visit_container(name, value)
            yield from self._visit_instance(name, value)

    def _inside_callable(self, name: str, value: Any) -> list[tuple[str, Any]] | None:
        kind = type(value)
        if kind is types.FunctionType:
            self.functions.append(value)
            return list(self._visit_function(name, value))
        if kind is _CACHED:
            if is_trusted(value.__module__) or not self._is_named:
                return []
            self.guards.add_probe(name, partial(_still_holds, value, held := _held_by(value)))
            return [(name, each) for each in held]
        if kind is types.BuiltinFunctionType:
            owner = value.__self__
            return [] if isinstance(owner, types.ModuleType) else [(name, owner)]
        if issubclass(kind, _WRAPPERS) or kind.__name__ == "method":
            if not is_known_function(getattr(value, "func", None)):
                self._cannot_see(f"the pool cannot see into {name}")  # its calls are not reported
            parts = ("__self__", "__func__", "fget", "func", "args", "keywords")
            return [(name, getattr(value, part, None)) for part in parts]
        return None

    def _visit_attributes(self, name: str, members: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """Those that no code names are guarded last, and need not be seen into."""
        self._seen[id(members)] = members
        self.guards.add_dict(name, members)
        for key, member in list(members.items()):
            if key in self._names or key == "_modules" or str(key).startswith("__"):
                yield f"{name}.{key}", member
            elif type(member) not in _CONSTANTS:
                self._unnamed.append((f"{name}.{key}", member))

    def _visit_container(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if issubclass(kind, dict):
            self.guards.add_dict(name, value)
            yield from ((f"{name}.{key}", each) for key, each in list(dict.items(value)))
        elif issubclass(kind, (list, tuple, deque)):
            if issubclass(kind, list):
                self.guards.add_list(name, value)
            elif issubclass(kind, deque):
                self.guards.add_probe(name, partial(_identities, value))
            yield from ((f"{name}[{at}]", each) for at, each in enumerate(list(value)))

    def _visit_instance(self, name: str, value: Any) -> Iterator[tuple[str, Any]]:
        kind = type(value)
        if isinstance(value, torch.jit.ScriptModule):
            self.blind_spot = f"{name.replace('._modules', '')} is TorchScript"
            yield from ((name, each) for each in (*value.parameters(), *value.buffers()))
        if kind.__module__.startswith(("torch._", "torch.jit")) and not hasattr(kind, "forward"):
            return
        if kind.__module__ in ("builtins", "typing", "collections"):
            return
        if kind.__flags__ & HEAP_TYPE and not kind.__module__.startswith("pybind11"):
            self.guards.add_type(name, value)
            yield name, kind
        if kind.__dictoffset__:
            yield from self._visit_attributes(name, object.__getattribute__(value, "__dict__"))
        for base in kind.__mro__:
            members = vars(base).values() if "__slots__" in vars(base) else ()
            for member in members:
                if type(member) is types.MemberDescriptorType:
                    path = f"{name}.{member.__name__}"
                    yield path, self.guards.add_attribute(path, value, member.__name__)

    def _visit_class(self, kind: type) -> Iterator[tuple[str, Any]]:
        for base in kind.__mro__:
            home = str(base.__module__).partition(".")[0]
            if base.__flags__ & HEAP_TYPE and home not in _PLUMBING:
                members = gc.get_referents(vars(base))[0]
                if id(members) in self._seen:
                    continue
                if home != "torch":
                    found = self._visit_attributes(base.__name__, members)
                    yield from (each for each in found if callable(each[1]) or ".__" not in each[0])
                elif base is not torch.nn.Module:  # which the compiler patches while it works
                    self._seen[id(members)] = members
                    self.guards.add_dict(base.__name__, members)

    def _visit_function(self, name: str, function: Any) -> Iterator[tuple[str, Any]]:
        if function.__code__ not in self._code:
            return
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            yield variable, self.guards.add_attribute(variable, cell, "cell_contents")
        yield from ((name, part) for part in (function.__defaults__, function.__kwdefaults__))
        if not is_trusted(function.__module__):
            for part in ("__code__", "__defaults__"):
                self.guards.add_attribute(name, function, part)
            yield from self._visit_attributes(name, vars(function))

    def _guard_tensor(self, name: str, tensor: Any) -> None:
        self.tensors.append(tensor)
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.layout != torch.strided or tensor.is_nested or tensor.dim() > 5:
            self.blind_spot = f"{name} is a kind of tensor that cannot be guarded"
            return
        self._storages.append(storage := tensor.untyped_storage())
        _guard_headers(self.guards, name, tensor)
        if tensor.is_cpu or not sees_tensor_headers():
            self.guards.add_probe(name, tensor.data_ptr)
        if tensor.is_cpu and not self._is_weight(tensor) and self._has_room(name, storage.nbytes()):
            self.guards.add_probe(name, storage.nbytes)
            self.guards.add_memory(name, storage.data_ptr(), storage.nbytes())

    def _guard_array(self, name: str, array: Any) -> None:
        if self._has_room(name, array.nbytes):
            self.guards.add_probe(name, lambda: (array.shape, array.dtype, array.tobytes()))

    def _has_room(self, name: str, size: int) -> bool:
        if self._host_bytes + size > _MAX_HOST_BYTES:
            self._cannot_see(f"{name} is too large an array on the host to compare on each call")
            return False
        self._host_bytes += size
        return True


def _guard_headers(guards: Guards, name: str, tensor: Any) -> None:
    guards.add_memory(name, tensor._cdata + _HEADER_START, _HEADER_SIZE)
    guards.add_memory(name, tensor.untyped_storage()._cdata + _ADDRESS_START, _ADDRESS_SIZE)


def forward_code(module: Any) -> dict[types.CodeType, dict[str, Any]]:
    """The code that a module is likely to run, before it has run any."""
    methods = (vars(base).get("forward") for m in module.modules() for base in type(m).__mro__)
    return {f.__code__: f.__globals__ for f in methods if type(f) is types.FunctionType}


def _held_by(cached: Any) -> list[Any]:
    """The keys and results in an `lru_cache`, and its function."""
    held = [each for each in gc.get_referents(cached) if each is not vars(cached)]
    table = next(each for each in reversed(held) if type(each) is dict)
    results = list(table.values()) if cached.cache_parameters()["maxsize"] is None else []
    return [each for each in held if each is not table] + results


def _still_holds(cached: Any, held: list[Any]) -> bool:
    return set(map(id, held)) <= set(map(id, _held_by(cached)))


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
        else getattr(generator, "get_state", int)()
    )


def _names_in(code: types.CodeType) -> list[str]:
    return [*code.co_names, *(each for each in code.co_consts if type(each) is str)]


def _imported_by(code: types.CodeType, names: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The modules that an import inside it may name, whether that is absolute or relative."""
    parts = str(names.get("__name__")).split(".")
    for name in _operands(code, "IMPORT_NAME") if not is_trusted(parts[0]) else ():
        for depth in range(len(parts) + 1):
            yield name, sys.modules.get(".".join(filter(None, [*parts[:depth], name])))


@functools.lru_cache(4096)
def _operands(code: types.CodeType, kind: str) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if kind in step.opname)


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
