cimport cython

@cython.final
cdef class TorchCall:
    cdef readonly object spec, key, layout, home, stream, autocast
    cdef readonly list leaves
    cdef readonly Py_ssize_t rows
    cdef readonly str skip_reason
    cdef readonly bint is_mixed
