"""Cleans a dropped generator up in its own scopes, whichever task sets off the collector.

Finalisers run in no set order, so the body's own, or that of a generator which it uses, could run
first, and unbound. Callbacks of weak references all run earlier.
"""

cimport cython
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uintptr_t

from threadctx._scope.entries cimport CALL, Entry, close_through, open_entry
from threadctx._scope.scope cimport Binding, open_block

cdef extern from "Python.h":
    const bint COLLECTOR_HOLDS_GARBAGE "CYTHON_COMPILING_IN_CPYTHON_FREETHREADING"
    Py_ssize_t Py_REFCNT(PyObject *)  # garbage in a cycle has references, and a dropped object none
    void PyObject_CallFinalizer(PyObject *)
    int PyObject_CallFinalizerFromDealloc(PyObject *)

cdef dict watches = {}  # a generator's address -> Watch


@cython.final
cdef class Watch:
    cdef PyObject *generator  # borrowed, and NULL once it is not watched
    cdef object reference, pinned
    cdef ContextRef ref
    cdef list blocks

    def __call__(self, reference):
        cdef PyObject *generator = self.generator
        if generator == NULL:
            return
        if self.pinned is None and Py_REFCNT(generator) and not COLLECTOR_HOLDS_GARBAGE:
            pin_collected()
        unwatch(generator)
        cdef Entry entry = None if self.ref is None else open_entry(None, self.ref, CALL)
        try:
            for binding in self.blocks or ():
                open_block(<Binding>binding)
            if Py_REFCNT(generator):
                PyObject_CallFinalizer(generator)
            else:
                PyObject_CallFinalizerFromDealloc(generator)
        finally:
            if entry is not None:
                close_through(entry)


cdef int watch(object generator, ContextRef ref=None, list blocks=None) except -1:
    """Its finaliser will run early: on `ref` and inside `blocks`, unless it binds itself."""
    cdef Watch watcher = watches.setdefault(<uintptr_t><PyObject *>generator, Watch.__new__(Watch))
    watcher.generator, watcher.ref, watcher.blocks = <PyObject *>generator, ref, blocks
    if watcher.reference is None:
        watcher.reference = PyWeakref_NewRef(generator, watcher)
    return 0


cdef int unwatch(PyObject *generator) except -1:
    cdef Watch watcher = watches.pop(<uintptr_t>generator, None)
    if watcher is not None:
        watcher.generator, watcher.reference = NULL, None
    return 0


cdef int pin_collected() except -1:
    """Keeps alive those whose callbacks have yet to run, since another's clean-up may free them."""
    cdef Watch watcher
    for watcher in watches.values():
        if watcher.reference is not None and watcher.reference() is None:
            if Py_REFCNT(watcher.generator):
                watcher.pinned = <object>watcher.generator
    return 0
