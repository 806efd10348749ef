"""A scope sets the thread's device, as `tf.device` does, but without starting TensorFlow."""

from __future__ import annotations

import sys
import threading
from _thread import get_ident
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

from threadctx._libraries.tensorflow import sessions
from threadctx._libraries.tensorflow.early import EarlyThreads
from threadctx._libraries.tensorflow.numbering import logical_devices
from threadctx._patching.patches import patch, wrap
from threadctx._scope import entries
from threadctx._scope.adapter import Adapter
from threadctx._scope.choices import with_libraries_on_cpu
from threadctx._scope.scope import Binding, binding_of

_THIS_PROCESS = "/job:localhost/replica:0/task:0/device:"


class _Named(str):
    """A device that the program has named with `tf.device`."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.blocks: list[_Block] = []  # innermost last


_thread = _Thread()


class TensorflowAdapter(Adapter):
    def __init__(self, library: Any) -> None:
        super().__init__(library)
        self._eager = sys.modules["tensorflow.python.eager.context"]
        self._early = EarlyThreads(self._name_of, self._select)
        self._parse = cache(library.DeviceSpec.from_string)
        self._started: dict[str, int] | None = None  # fixed once TensorFlow has started
        self._final: dict[object, tuple[str, Any]] = {}  # likewise: a device's name and spec

    def prepare(self) -> None:
        _follow_devices(self._eager._EagerDeviceContext, self)

    def _devices(self) -> dict[str, int]:
        if self._started is None and self._eager.context()._initialized:
            self._started = logical_devices(self.library.config)
        return logical_devices(self.library.config) if self._started is None else self._started

    def _name_of(self, device: Any) -> str:
        """Empty if TensorFlow has no GPU."""
        if isinstance(device, _Named):
            return str(device)
        if device == "cpu":
            return f"{_THIS_PROCESS}CPU:0"
        devices = self._devices()
        names = (_THIS_PROCESS + name for name, number in devices.items() if number == device)
        # TensorFlow would replace an unknown GPU in silence, but refuses this name and quotes it.
        hidden = f"cuda{device} is hidden from TensorFlow: add it to set_visible_devices"
        return next(names, hidden) if devices else ""

    def _place_of(self, context: Any, device: Any) -> tuple[str, Any]:
        if (place := self._final.get(device)) is None:
            is_final = context._initialized
            name = self._name_of(device)
            place = name, self._parse(name if name.startswith("/") else "")
            if is_final:
                self._final[device] = place
        return place

    def _select(self, context: Any, device: Any) -> None:
        may_change = not context._initialized and type(device) is int
        name, spec = self._place_of(context, device)
        context._set_device(name, spec)
        if may_change:
            self._early.add(context, device, name)
        elif self._early.named:
            self._early.named.pop(get_ident(), None)

    def scope(self, device: Any) -> AbstractContextManager[object]:
        context = self._eager.context()
        block = _Block(self, context, device)
        if isinstance(device, _Named):
            return block
        if context._initialized and not self._place_of(context, device)[0]:
            return nullcontext()
        if context.executing_eagerly() or not self.library.inside_function():
            return block
        graph = self.library.compat.v1.get_default_graph()  # that of the function being traced
        return _both(graph.device(self._place_of(context, device)[1].to_string()), block)

    def _number_of(self, name: str) -> int | str | None:
        spec = self.library.DeviceSpec.from_string(name)
        number = self._devices().get(f"{spec.device_type}:{spec.device_index or 0}")
        return "cpu" if number is None and spec.device_type == "CPU" else number

    def as_target(self, thing: Any) -> int | str | None:
        config = self.library.config
        if isinstance(thing, config.PhysicalDevice):
            return int(thing.name.rpartition(":")[2]) if thing.device_type == "GPU" else "cpu"
        return self._number_of(thing.name) if isinstance(thing, config.LogicalDevice) else None

    def current_device(self) -> int | str | None:
        if (blocks := _thread.blocks) and not isinstance(blocks[-1].device, _Named):
            return blocks[-1].device  # type: ignore[no-any-return]
        spec = self._eager.context().device_spec
        return self._number_of(spec.to_string()) if spec.device_type else None

    def _check_session(self, session: Any) -> None:
        if (device := entries.bound_device()) >= 0:
            sessions.check(session, device, self._devices())

    def gpus_holding(self, thing: Any) -> set[int] | None:
        if not issubclass(type(thing), self.library.Variable):  # small tensors stay on the CPU
            return None
        number = self._number_of(thing.device)
        return {number} if isinstance(number, int) else set()


class _Block:
    """Sets the thread's device without `tf.device`, which would start TensorFlow."""

    __slots__ = ("_adapter", "_before", "_blocks", "_context", "device")

    def __init__(self, adapter: TensorflowAdapter, context: Any, device: Any) -> None:
        self._adapter, self._context, self.device = adapter, context, device

    def __enter__(self) -> None:
        context, self._blocks = self._context, _thread.blocks
        self._before = context.device_name, context.device_spec
        self._adapter._select(context, self.device)
        self._blocks.append(self)

    def __exit__(self, *error: object) -> None:
        self._blocks.pop()
        if self._blocks:  # its name may have changed meanwhile
            self._adapter._select(self._context, self._blocks[-1].device)
        else:
            self._adapter._early.named.pop(get_ident(), None)
            self._context._set_device(*self._before)


@contextmanager
def _both(outer: AbstractContextManager[object], inner: _Block) -> Iterator[None]:
    with outer, inner:
        yield


@patch("tensorflow", "choosing a device", essential=True)
def _follow_devices(block_class: Any, adapter: TensorflowAdapter) -> None:
    """In a scope, a `tf.device` pauses with its task, and a session refuses a graph that would run
    on another GPU. A scope that opened before TensorFlow started takes up its final numbering.

    A `tf.device` becomes a scope that binds no context, so whatever pauses scopes pauses it too.
    """

    def enter(plain_enter: Any, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not _thread.blocks:
            return plain_enter(block, *args, **kwargs)
        plain_enter(block, *args, **kwargs)  # TensorFlow checks the name, and completes it
        name = _Named(block._ctx.device_spec.to_string())
        plain_exit(block, None, None, None)
        binding = binding_of(with_libraries_on_cpu(None, ((adapter, name),)))
        block._stack.append(binding.__enter__())
        return None

    def leave(plain_exit: Any, block: Any, /, *error: Any) -> Any:
        is_scope = block._stack and isinstance(block._stack[-1], Binding)
        return block._stack.pop().__exit__(*error) if is_scope else plain_exit(block, *error)

    def extend_graph(extend: Any, session: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapter._check_session(session)
        return extend(session, *args, **kwargs)

    plain_exit = block_class.__exit__
    wrap(block_class, "__enter__", enter)
    wrap(block_class, "__exit__", leave)
    session_class = import_module("tensorflow.python.client.session").BaseSession
    wrap(session_class, "_extend_graph", extend_graph)  # every way to run a graph begins with it


@patch("tensorflow", "starting the profiler")
def notice_profiler(tensorflow: Any, wrapper: Any) -> None:
    """A watch gives up CUPTI first."""
    wrap(tensorflow.profiler.experimental, "start", wrapper)
