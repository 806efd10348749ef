"""What the compiled scope and the lower folders need from the modules above them.

The module that provides a hook assigns it here, so mypy checks both sides. That module is imported
on the hook's first use, which keeps `import threadctx` quick.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal

    from threadctx._scope.adapter import Adapter
    from threadctx._scope.contexts import ContextRef
    from threadctx._scope.library_hooks import LibraryHook
    from threadctx._scope.scope import Binding

    HostKind = Literal["event loops", "compiled loops", "threads", "greenlets"]

parse_target: Callable[[object], ContextRef]
captured_context: Callable[[], ContextRef | None]
library_hooks_for: Callable[[ContextRef], tuple[tuple[LibraryHook, ...], bool]]
before_emptying_stack: Callable[[], None]
decorate: Callable[[Binding, Any], Any]
bind_if_initializer: Callable[[object, object], bool]
follow_running_coroutine: Callable[[bool], None]
follow_greenlets: Callable[[], bool]
in_green_thread: Callable[[], bool]
built_in_adapters: dict[str, Callable[[Any], Adapter]]
watch_library_imports: Callable[[], None]
reach_hosts: Callable[[HostKind], None]

# The modules in which pools call their initializers.
POOL_MODULES = frozenset(
    [
        *("concurrent.futures.thread", "concurrent.futures.process", "multiprocessing.pool"),
        *("billiard.pool", "multiprocess.pool", "torch.utils.data._utils.worker"),
        *("loky.process_executor", "joblib.externals.loky.process_executor"),
    ]
)

PROVIDERS = {
    "_scope.targets": ["parse_target"],
    "_scope.registry": ["captured_context", "library_hooks_for", "before_emptying_stack"],
    "_follow.decorators": ["decorate"],
    "_follow.tasks": ["follow_running_coroutine"],
    "_follow.greenlets": ["follow_greenlets", "in_green_thread"],
    "_gpus.initializer": ["bind_if_initializer"],
    "_libraries": ["built_in_adapters", "watch_library_imports"],
    "_hosts": ["reach_hosts"],
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in PROVIDERS.items():
            if name in names:
                __import__(f"threadctx.{module}")
                return globals()[name]
        raise AttributeError(name)
