from collections.abc import Callable

from threadctx._scope.contexts import ContextRef
from threadctx._scope.library_hooks import LibraryHook

def add_to_open_entries(
    source: object, hook_for: Callable[[ContextRef], LibraryHook | None]
) -> bool: ...
