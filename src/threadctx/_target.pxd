cimport cython

from threadctx._cuda cimport CUcontext

@cython.final
cdef class Target:
    cdef CUcontext context
    cdef unsigned long long serial
    cdef readonly int index
    cdef readonly bint primary
    cdef readonly object owner
    cdef readonly object spelling
    cdef object locate
    cdef Target located
    cdef dict plans
    cdef tuple last_steps
    cdef unsigned long long steps_at  # the version of sys.modules for which those hold

    cdef Target activate(self)
    cdef tuple steps(self)
    cdef bint known_to_need_no_steps(self) noexcept

cdef unsigned imported_libraries() except? 0xffffffff
cdef Target target_of(CUcontext context)
