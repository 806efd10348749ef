from threadctx._driver.cuda_api cimport CUDA_SUCCESS, CUcontext, api

cdef bint rebuild_stack(CUcontext popped, CUcontext slot, list expected) except -1


cdef inline bint pop_to(CUcontext previous, CUcontext *popped) noexcept:
    """Pops once. Returns whether that made `previous` current."""
    cdef CUcontext current = NULL
    if api.cuCtxPopCurrent(popped) != CUDA_SUCCESS:
        popped[0] = NULL
    if popped[0] == NULL:
        return False
    return api.cuCtxGetCurrent(&current) == CUDA_SUCCESS and current == previous
