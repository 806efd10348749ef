from cpython.ref cimport PyObject

from threadctx._scope.contexts cimport ContextRef

cdef int watch(object generator, ContextRef ref=*, list blocks=*) except -1
cdef int unwatch(PyObject *generator) except -1
