cimport cython

@cython.final
cdef class Tree:
    cdef readonly object spec
    cdef readonly list leaves
    cdef readonly str oddity
    cdef bint enters_objects
    cdef object take_apart(self, value, int depth)
    cdef tuple take_each_apart(self, values, int depth)

cpdef object rebuild(spec, list leaves)
cdef bint is_constant(value) except -1
