"""Adds a hook to scopes that were open before its library was imported."""

from threadctx._driver.cuda_api cimport api, peek, pop, push
from threadctx._scope.entries cimport Entry, enter_hook, top_entry
from threadctx._scope.library_hooks cimport LibraryHook


def add_to_open_entries(source, hook_for):
    """Gives each of this thread's entries `hook_for(ref)`, unless it has a hook from `source`.

    Returns whether it reached them all. An entry under another library's context must wait.
    """
    return add_from(top_entry(), source, hook_for, True)


cdef bint add_from(Entry entry, source, hook_for, bint may_lift) except -1:
    while entry is not None and (entry.ref.context == NULL or entry.generation != api.generation):
        entry = entry.below
    if entry is None:
        return True
    if any([(<LibraryHook>each).source is source for each in entry.hooks or ()]):
        return add_from(entry.below, source, hook_for, False)
    if not may_lift or peek() != entry.ref.context:
        return False
    hook = hook_for(entry.ref)
    pop()  # a hook runs just after its entry's push, so the slots above must come off first
    try:
        if peek() != entry.previous:
            return False
        reached_all = add_from(entry.below, source, hook_for, True)
    finally:
        push(entry.ref.context)
    if hook is not None:
        enter_hook(entry, hook)
        entry.hooks = (*(entry.hooks or ()), hook)
    return reached_all
