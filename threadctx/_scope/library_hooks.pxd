from threadctx._driver.cuda_api cimport CUcontext

cdef class LibraryHook:
    cdef public object source  # the adapter that made it

    cdef object enter(self, CUcontext context, CUcontext previous)
    cdef bint leave(self, object saved) except -1
    cdef LibraryHook keep_choice(self)

cdef void guard_thread_exit() noexcept
cdef void drop_exit_guard(bint interpreter_exiting) noexcept
