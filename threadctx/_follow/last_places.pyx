"""A generator whose steps ran as a pool's work cleans up where it last ran, if it is dropped.

A server drops a half-sent body, and whichever request sets off the collector would close it. The
callback of a weak reference runs just before that.
"""

cimport cython
from cpython.ref cimport PyObject
from cpython.weakref cimport PyWeakref_NewRef
from libc.stdint cimport uintptr_t

from threadctx._scope.contexts cimport ContextRef
from threadctx._scope.entries cimport CALL, Entry, close_through, open_entry
from threadctx._scope.scope cimport Binding, open_block

cdef extern from "coroutines.h":
    const bint TC_COLLECTOR_HOLDS_GARBAGE
    bint tc_is_being_freed(PyObject *generator)
    void tc_finalize_now(PyObject *generator)

cdef dict places = {}  # a generator's address -> LastPlace


@cython.final
cdef class LastPlace:
    cdef PyObject *generator  # borrowed
    cdef object watch, pinned
    cdef ContextRef ref
    cdef list blocks

    def __call__(self, watch):
        cdef Entry entry
        if self.pinned is None and not tc_is_being_freed(self.generator):
            pin_collected_generators()
        del places[<uintptr_t>self.generator]
        try:
            entry = open_entry(None, self.ref, CALL)
            try:
                for binding in self.blocks or ():
                    open_block(<Binding>binding)
                tc_finalize_now(self.generator)
            finally:
                close_through(entry)
        finally:
            self.watch = self.pinned = None


cdef int note_last_place(object generator, ContextRef ref, list blocks) except -1:
    address = <uintptr_t><PyObject *>generator
    cdef LastPlace place = places.get(address)
    if generator.gi_frame is None:  # it has finished
        if place is not None:
            place.watch = None
            places.pop(address, None)
        return 0
    if place is None:
        place = LastPlace.__new__(LastPlace)
        place.generator, place.watch = <PyObject *>generator, PyWeakref_NewRef(generator, place)
        if places.setdefault(address, place) is not place:  # another thread was quicker
            place.watch = None
    place.ref, place.blocks = ref, blocks
    return 0


cdef int pin_collected_generators() except -1:
    """Keeps alive the collected generators whose callbacks have yet to run. Call it before any
    garbage's own code, which could free them.
    """
    cdef LastPlace place
    if not TC_COLLECTOR_HOLDS_GARBAGE:
        for place in places.values():
            if place.watch() is None and not tc_is_being_freed(place.generator):
                place.pinned = <object>place.generator
    return 0
