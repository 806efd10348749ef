from threadctx._scope.contexts cimport ContextRef

cdef object bind_new_async_generators(ContextRef home)
cdef void unbind_new_async_generators(object finalizer) noexcept
