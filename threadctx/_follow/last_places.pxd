from threadctx._scope.contexts cimport ContextRef

cdef int note_last_place(object generator, ContextRef ref, list blocks) except -1
cdef int pin_collected_generators() except -1
