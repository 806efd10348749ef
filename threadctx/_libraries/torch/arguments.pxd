cimport cython

from threadctx._serving.replay.launcher cimport Move
from threadctx._serving.requests cimport Call

@cython.final
cdef class Kind:
    cdef public list limits
    cdef public Py_ssize_t largest, sightings
    cdef public bint is_watched, is_stateless

@cython.final
cdef class Layout:
    cdef readonly tuple pads
    cdef public object padding_reason
    cdef public Py_ssize_t shortest, sightings

@cython.final
cdef class TorchCall(Call):
    cdef readonly object args, kwargs, spec, home, stream, settings, modes, locals
    cdef readonly Kind kind
    cdef readonly Layout layout
    cdef readonly Py_ssize_t length
    cdef readonly bint is_mixed, is_item
    cdef public list warmed  # the devices that an example has warmed up
    cdef list parts
    cpdef TorchCall with_tensors(self, list tensors, Py_ssize_t length)
    cdef Move span_of(self, Py_ssize_t at) except *
    cpdef bint is_in_range(self) except -1
