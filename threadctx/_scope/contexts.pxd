cimport cython

from threadctx._driver.cuda_api cimport CUcontext

@cython.final
cdef class ContextRef:
    cdef CUcontext context
    cdef unsigned long long serial
    cdef readonly int index
    cdef readonly bint primary
    cdef readonly object owner
    cdef readonly object spelling
    cdef readonly tuple on_cpu
    cdef ContextRef plain
    cdef dict variants
    cdef object locate
    cdef ContextRef located
    cdef dict plans
    cdef tuple last_hooks
    cdef unsigned long long hooks_at  # the version of the imports for which those hold

    cdef ContextRef activate(self)
    cdef tuple library_hooks(self)

cdef ContextRef ref_of(CUcontext context)
