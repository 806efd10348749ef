from threadctx._serving.replay.launcher cimport ArrayLauncher

cdef class Replayable(ArrayLauncher):
    cdef public object flag
    cdef public list state, undo

cdef class Lookup:
    cdef readonly object cache
    cdef readonly list fed, hidden, state
    cdef public object shape_result
    cdef dict recordings
    cdef list weights
    cdef object array_type
    cdef public bint is_stale
    cpdef key_of(self, args, list hidden)
    cpdef list replay(self, args)
