"""Which adapter belongs to which module. Each is loaded only once its library has been."""

from __future__ import annotations

import sys
from _thread import allocate_lock
from functools import partial

from threadctx._driver.streams import Stream
from threadctx._errors import ThreadCtxError
from threadctx._patching.import_hook import after_import, is_imported
from threadctx._scope import choices, hooks, imports, installed_adapters
from threadctx._scope.adapter import Adapter, device_name, failure
from threadctx._scope.library_hooks import LibraryHook, WithBlock
from threadctx._scope.scope import binding_of, drivers_ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from threadctx._scope.contexts import ContextRef

_built_in = hooks.built_in_adapters
# A module's name and what makes its adapter -> the adapter, once it is made.
_adapters: dict[tuple[str, Callable[[Any], Adapter]], list[Adapter]] = {}
_active: tuple[int, list[Adapter]] = 0, []  # the version of the imports, and the answer for it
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
    _add(module_name.strip(), adapter_class)


def _add(module_name: str, source: Callable[[Any], Adapter]) -> None:
    if (module_name, source) not in _adapters and _first_time.locked():
        _take_up_on_import(module_name, source)
    _adapters.setdefault((module_name, source), [])
    count = 0
    while count != len(_adapters):  # another thread may be registering too
        count = len(keys := tuple(_adapters))
        imports.watch(keys)


def _adapter(module_name: str, source: Callable[[Any], Adapter]) -> Adapter | None:
    """None while the library is still being imported."""
    made = _adapters[module_name, source]
    if not made:
        if not is_imported(sys.modules.get(module_name)):
            return None
        _make(module_name, source)
    return made[0]  # the first, if threads raced


def _make(module_name: str, source: Callable[[Any], Adapter]) -> None:
    try:
        _adapters[module_name, source].append(source(sys.modules[module_name]))
    except Exception as error:
        if not isinstance(source, type):
            raise
        raise failure(source, f"being made for {module_name}", error) from error


def _survey() -> tuple[list[tuple[str, Adapter]], bool]:
    """The adapters of the imported libraries, and whether all of those have finished importing."""
    imported = [key for key in list(_adapters) if sys.modules.get(key[0]) is not None]
    ready = [(key[0], adapter) for key in imported if (adapter := _adapter(*key)) is not None]
    return ready, len(ready) == len(imported)


def by_module() -> list[tuple[str, Adapter]]:
    return _survey()[0]


def active() -> list[Adapter]:
    """The adapters of the libraries that have finished importing."""
    global _active
    version, (known_at, known) = imports.imports_version(), _active
    if version == known_at:
        return known
    ready, complete = _survey()
    adapters = [adapter for _, adapter in ready]
    if complete:
        _active = version, adapters
    return adapters


def current_streams() -> list[Stream]:
    """Those that the libraries use on this thread, other than the default stream."""
    handles = {handle for adapter in active() for handle in adapter.current_streams()}
    return [Stream(handle) for handle in handles if handle]


def hooks_for(ref: ContextRef) -> tuple[tuple[LibraryHook, ...], bool]:
    prepare()
    ready, complete = _survey()
    made = (_hook(adapter, ref) for _, adapter in ready)
    return tuple(hook for hook in made if hook is not None), complete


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
        for key in list(_adapters):
            _take_up_on_import(*key)
        hooks.reach_hosts("event loops")
        hooks.watch_library_imports()
    for adapter in active():
        adapter.prepare()


def _take_up_on_import(module_name: str, source: Callable[[Any], Adapter]) -> None:
    def take_up() -> None:
        try:
            _take_up(module_name, source)
        except ThreadCtxError:
            if not isinstance(source, type):  # a program's own adapter fails its next scope instead
                raise

    after_import(module_name, take_up)


def _take_up(module_name: str, source: Callable[[Any], Adapter]) -> None:
    """Prepares a library as soon as it is imported, since no later scope may be entered."""
    made = _adapters[module_name, source]
    if not made:
        _make(module_name, source)
    made[0].prepare()
    if not made[0].follows_context:
        from threadctx._scope.late_imports import join_open_scopes

        join_open_scopes(made[0], module_name, partial(_hook, made[0]))


def built_in(module_name: str) -> Any:
    """The adapter of a library that has been imported, though its package may not have finished."""
    if not (made := _adapters[module_name, _built_in[module_name]]):
        _take_up(module_name, _built_in[module_name])
    return made[0]


def captured() -> ContextRef | None:
    preferred, on_cpu = choices.chosen(active())
    ref = preferred or drivers_ref()
    return choices.with_libraries_on_cpu(ref, on_cpu) if on_cpu else ref


def _before_emptying_stack() -> None:
    for adapter in active():
        adapter._before_emptying_stack()


hooks.captured_context, hooks.library_hooks_for = captured, hooks_for
hooks.before_emptying_stack = _before_emptying_stack
for _pair in (*_built_in.items(), *installed_adapters.installed()):
    _add(*_pair)
