"""A scope sets the thread's device, as `tf.device` does, but without starting TensorFlow."""

from __future__ import annotations

import sys
import threading
from _thread import get_ident
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any

from threadctx._libraries.tensorflow import sessions
from threadctx._libraries.tensorflow.early import EarlyThreads
from threadctx._libraries.tensorflow.numbering import logical_devices
from threadctx._patching.patches import patch, wrap
from threadctx._scope import entries
from threadctx._scope.adapter import Adapter

_THIS_PROCESS = "/job:localhost/replica:0/task:0/device:"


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
        self._own_specs: set[int] = set()  # the ids of those that it has given
        self._started: dict[str, int] | None = None  # fixed once TensorFlow has started
        self._final: dict[object, tuple[str, Any]] = {}  # likewise: a device's name and spec

    def prepare(self) -> None:
        _check_sessions(self)

    def _devices(self) -> dict[str, int]:
        if self._started is None and self._eager.context()._initialized:
            self._started = logical_devices(self.library.config)
        return logical_devices(self.library.config) if self._started is None else self._started

    def _name_of(self, device: Any) -> str:
        """Empty if TensorFlow has no GPU."""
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
            self._own_specs.add(id(place[1]))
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
        spec = self._eager.context().device_spec
        if (blocks := _thread.blocks) and id(spec) in self._own_specs:
            return blocks[-1].device  # type: ignore[no-any-return]
        return self._number_of(spec.to_string()) if spec.device_type else None

    def _own_choice(self, given: object) -> Callable[[], AbstractContextManager[object]] | None:
        """A `tf.device` block insists on finding its very own spec when it ends."""
        context = self._eager.context()
        if not _thread.blocks or id(context.device_spec) in self._own_specs:
            return None
        return partial(_on_device, context, context.device_name, context.device_spec)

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
        if (
            self._blocks and id(self._before[1]) in self._adapter._own_specs
        ):  # its name may be stale
            self._adapter._select(self._context, self._blocks[-1].device)
        else:
            self._adapter._early.named.pop(get_ident(), None)
            self._context._set_device(*self._before)


@contextmanager
def _both(outer: AbstractContextManager[object], inner: _Block) -> Iterator[None]:
    with outer, inner:
        yield


@contextmanager
def _on_device(context: Any, name: str, spec: Any) -> Iterator[None]:
    before = context.device_name, context.device_spec
    context._set_device(name, spec)
    yield
    context._set_device(*before)


@patch("tensorflow", "running a session's graph", essential=True)
def _check_sessions(adapter: TensorflowAdapter) -> None:
    """In a scope, a session refuses a graph that would run on another GPU."""

    def extend_graph(extend: Any, session: Any, /, *args: Any, **kwargs: Any) -> Any:
        adapter._check_session(session)
        return extend(session, *args, **kwargs)

    session_class = import_module("tensorflow.python.client.session").BaseSession
    wrap(session_class, "_extend_graph", extend_graph)  # every way to run a graph begins with it


@patch("tensorflow", "starting the profiler")
def notice_profiler(tensorflow: Any, wrapper: Any) -> None:
    """A watch gives up CUPTI first."""
    wrap(tensorflow.profiler.experimental, "start", wrapper)
