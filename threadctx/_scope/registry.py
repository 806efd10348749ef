"""Which adapter belongs to which module. Each is loaded only once its library has been."""

from __future__ import annotations

import sys
from _thread import allocate_lock
from collections.abc import Callable
from functools import partial
from typing import Any

from threadctx._driver import cuda_api
from threadctx._driver.streams import Stream
from threadctx._errors import ThreadCtxError
from threadctx._patching.import_hook import after_import, is_imported
from threadctx._scope import entries, hooks, imports, installed_adapters
from threadctx._scope.adapter import Adapter, device_name, failure
from threadctx._scope.contexts import ContextRef
from threadctx._scope.library_hooks import LibraryHook, WithBlock
from threadctx._scope.scope import binding_of, drivers_ref, gpu_context

_Key = tuple[str, Callable[[Any], Adapter]]  # a module's name, and what makes its adapter

_NO_GPU = ContextRef("cpu")
_registered = dict.fromkeys([*hooks.built_in_adapters.items(), *installed_adapters.installed()])
_made: dict[_Key, Adapter] = {}
_active: tuple[tuple[_Key, ...], list[Adapter]] = (), []  # imported libraries, and their adapters
_first_time = allocate_lock()  # taken once, and never released


def register(module_name: str, adapter_class: type[Adapter]) -> None:
    """Use an adapter once `module_name` is imported.

    It imports nothing. Adapters are entered in the order of registration, after the built-in ones,
    and registering a pair again does nothing.

    If the adapter raises, the thread is left as it was and a ThreadCtxError names the adapter. An
    adapter from an entry point is switched off with a warning instead.

    For example:

        register("fastlib", FastLibAdapter)
    """
    if not isinstance(module_name, str) or not all(
        part.isidentifier() for part in module_name.strip().split(".")
    ):
        raise TypeError(
            f"register() takes a module's name as text, such as 'cuda.core', not {module_name!r}."
        )
    if not isinstance(adapter_class, type) or not issubclass(adapter_class, Adapter):
        raise TypeError(
            "register() takes a subclass of threadctx.adapters.Adapter (the class, not an "
            f"instance), not {adapter_class!r}."
        )
    key = module_name.strip(), adapter_class
    if key not in _registered and _first_time.locked():
        after_import(key[0], partial(_take_up, key))
    _registered[key] = None
    imports.watch(_registered)


def _adapter(key: _Key) -> Adapter:
    name, source = key
    try:
        return _made[key] if key in _made else _made.setdefault(key, source(sys.modules[name]))
    except Exception as error:
        if not isinstance(source, type):
            raise
        raise failure(source, f"being made for {name}", error) from error


def by_module() -> list[tuple[str, Adapter]]:
    """The adapters of the libraries that have finished importing, with their modules' names."""
    return [
        (key[0], _adapter(key))
        for key in imports.imported_libraries()
        if key in _made or is_imported(sys.modules.get(key[0]))
    ]


def active() -> list[Adapter]:
    global _active
    imported, (known_for, adapters) = imports.imported_libraries(), _active
    if imported is not known_for:
        adapters = [adapter for _, adapter in by_module()]
        if len(adapters) == len(imported):
            _active = imported, adapters
    return adapters


def current_streams() -> list[Stream]:
    """Those that the libraries use on this thread, other than the default stream."""
    handles = {handle for adapter in active() for handle in adapter.current_streams()}
    return [Stream(handle) for handle in handles if handle]


def hooks_for(ref: ContextRef) -> tuple[tuple[LibraryHook, ...], bool]:
    """The hooks of a scope, and whether every library has finished importing."""
    prepare()
    adapters = active()
    made = tuple(filter(None, (_hook(adapter, ref) for adapter in adapters)))
    return made, len(adapters) == len(imports.imported_libraries())


def _hook(adapter: Adapter, ref: ContextRef) -> LibraryHook | None:
    def blame(verb: str, error: Exception) -> Exception:
        return failure(type(adapter), f"{verb} a scope on {device_name(ref.index)}", error)

    make: Any
    if (cpu := dict(ref.on_cpu).get(adapter)) is not None:
        make = partial(adapter.scope, cpu)
    else:
        make = adapter.scope_for(binding_of(ref)) if ref.index >= 0 else None
    if make is None:
        return None
    own_choice = partial(adapter._own_choice, ref.index if cpu is None else cpu)
    hook = make if isinstance(make, LibraryHook) else WithBlock(make, blame, own_choice)
    hook.source = adapter
    return hook


def prepare() -> None:
    """Makes the lasting changes to the libraries that are imported, and to others as they are."""
    if not sys.is_finalizing() and _first_time.acquire(blocking=False):
        for key in list(_registered):
            after_import(key[0], partial(_take_up, key))
        hooks.reach_hosts("event loops")
        hooks.watch_library_imports()
    for adapter in active():
        adapter.prepare()


def _take_up(key: _Key) -> None:
    """Prepares a library as soon as it is imported, since no later scope may be entered."""
    try:
        adapter = _adapter(key)
        adapter.prepare()
        if not adapter.follows_context:
            from threadctx._scope.late_imports import join_open_scopes

            join_open_scopes(adapter, key[0], partial(_hook, adapter))
    except ThreadCtxError:
        if not isinstance(key[1], type):  # a program's own adapter fails its next scope instead
            raise


def built_in(module_name: str) -> Any:
    """The adapter of a library that has been imported, though its package may not have finished."""
    if (key := (module_name, hooks.built_in_adapters[module_name])) not in _made:
        _take_up(key)
    return _made[key]


def ref_for(target: object) -> ContextRef:
    """For what an adapter's `as_target` gives."""
    return target if isinstance(target, ContextRef) else gpu_context(target)._ref


def captured() -> ContextRef | None:
    """A device that a library has chosen for this thread comes before the driver's context."""
    preferred, on_cpu = None, []
    for adapter in active():
        device = adapter.current_device()
        if device is None:
            continue
        if hasattr(device, "__index__"):
            # If it only repeats what the scope told it, the driver knows better.
            if device not in (entries.bound_device(), cuda_api.get_device()):
                preferred = preferred or ref_for(device)
        elif (ref := ref_for(device).peek()).index < 0:
            on_cpu.append((adapter, device))
        else:
            preferred = preferred or ref
    preferred = preferred or drivers_ref()
    return (preferred or _NO_GPU).with_on_cpu(tuple(on_cpu)) if on_cpu else preferred


def _before_emptying_stack() -> None:
    for adapter in active():
        adapter._before_emptying_stack()


hooks.captured_context, hooks.library_hooks_for = captured, hooks_for
hooks.before_emptying_stack = _before_emptying_stack
imports.watch(_registered)
