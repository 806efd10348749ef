"""Adds a hook to scopes that were open before its library was imported."""

from threadctx._driver.cuda_api cimport api, peek, pop, push
from threadctx._scope.entries cimport Entry, top_entry
from threadctx._scope.library_hooks cimport LibraryHook


def add_to_open_entries(source, hook_for):
    """Gives each of this thread's entries `hook_for(ref)`, unless it has a hook from `source`.

    Returns whether it reached them all. An entry under another library's context must wait.
    """
    cdef Entry entry
    entries = open_entries()
    lifted = []
    try:
        # A hook runs just after its entry's push, so the slots above must come off first.
        for entry in entries:
            if has_hook_from(entry, source) or peek() != entry.ref.context:
                break
            hook = hook_for(entry.ref)
            pop()
            lifted.append((entry, hook if peek() == entry.previous else False))
            if peek() != entry.previous:
                break
    finally:
        put_back(lifted)
    reached = len([pair for pair in lifted if pair[1] is not False])
    return all([has_hook_from(entry, source) for entry in entries[reached:]])


cdef list open_entries():
    """Those that have a slot, innermost first."""
    cdef Entry entry = top_entry()
    entries = []
    while entry is not None:
        if entry.ref.context != NULL and entry.generation == api.generation:
            entries.append(entry)
        entry = entry.below
    return entries


cdef bint has_hook_from(Entry entry, source) except -1:
    return any([(<LibraryHook>hook).source is source for hook in entry.hooks or ()])


cdef int put_back(list lifted) except -1:
    cdef Entry entry
    error = None
    for entry, hook in reversed(lifted):
        push(entry.ref.context)
        if not hook or error is not None:
            continue
        try:
            saved = (<LibraryHook>hook).enter(entry.ref.context, entry.previous)
        except BaseException as raised:
            error = raised
        else:
            entry.hooks = (*(entry.hooks or ()), hook)
            entry.saved = (saved, entry.saved) if entry.entered else saved
            entry.entered += 1
    if error is not None:
        raise error
    return 0
