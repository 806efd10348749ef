cdef extern from "loader.h" nogil:
    ctypedef int CUresult
    ctypedef int CUdevice
    ctypedef unsigned long long CUdeviceptr
    cdef struct CUctx_st
    cdef struct CUstream_st
    cdef struct CUevent_st
    cdef struct CUgraph_st
    ctypedef CUgraph_st *CUgraph
    ctypedef CUctx_st *CUcontext
    ctypedef CUstream_st *CUstream
    ctypedef CUevent_st *CUevent

    enum:
        CUDA_SUCCESS
        CUDA_ERROR_INVALID_VALUE
        CUDA_ERROR_NOT_INITIALIZED
        CUDA_ERROR_STUB_LIBRARY
        CUDA_ERROR_NO_DEVICE
        CUDA_ERROR_INVALID_DEVICE
        CUDA_ERROR_INVALID_CONTEXT
        CUDA_ERROR_NOT_READY
        CUDA_ERROR_CONTEXT_IS_DESTROYED
        CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
        CU_POINTER_ATTRIBUTE_CONTEXT
        CU_STREAM_CAPTURE_MODE_RELAXED
        CU_STREAM_NON_BLOCKING
        CU_EVENT_DISABLE_TIMING
        CU_CTX_SCHED_MASK

    ctypedef struct Driver:
        CUresult (*cuDriverGetVersion)(int *) noexcept nogil
        CUresult (*cuGetErrorName)(CUresult, const char **) noexcept nogil
        CUresult (*cuGetErrorString)(CUresult, const char **) noexcept nogil
        CUresult (*cuDeviceGetCount)(int *) noexcept nogil
        CUresult (*cuDeviceGetName)(char *, int, CUdevice) noexcept nogil
        CUresult (*cuDeviceGetUuid)(char *, CUdevice) noexcept nogil
        CUresult (*cuDeviceGetUuid_v2)(char *, CUdevice) noexcept nogil
        CUresult (*cuDeviceGetPCIBusId)(char *, int, CUdevice) noexcept nogil
        CUresult (*cuDeviceTotalMem)(size_t *, CUdevice) noexcept nogil
        CUresult (*cuDevicePrimaryCtxRetain)(CUcontext *, CUdevice) noexcept nogil
        CUresult (*cuDevicePrimaryCtxGetState)(CUdevice, unsigned *, int *) noexcept nogil
        CUresult (*cuDevicePrimaryCtxSetFlags)(CUdevice, unsigned) noexcept nogil
        CUresult (*cuCtxGetCurrent)(CUcontext *) noexcept nogil
        CUresult (*cuCtxSetCurrent)(CUcontext) noexcept nogil
        CUresult (*cuCtxPushCurrent)(CUcontext) noexcept nogil
        CUresult (*cuCtxPopCurrent)(CUcontext *) noexcept nogil
        CUresult (*cuCtxGetDevice)(CUdevice *) noexcept nogil
        CUresult (*cuCtxGetApiVersion)(CUcontext, unsigned *) noexcept nogil
        CUresult (*cuCtxGetId)(CUcontext, unsigned long long *) noexcept nogil
        CUresult (*cuCtxSynchronize)() noexcept nogil
        CUresult (*cuStreamCreate)(CUstream *, unsigned) noexcept nogil
        CUresult (*cuStreamQuery)(CUstream) noexcept nogil
        CUresult (*cuStreamSynchronize)(CUstream) noexcept nogil
        CUresult (*cuStreamWaitEvent)(CUstream, CUevent, unsigned) noexcept nogil
        CUresult (*cuStreamGetCtx)(CUstream, CUcontext *) noexcept nogil
        CUresult (*cuStreamGetGreenCtx)(CUstream, void **) noexcept nogil
        CUresult (*cuStreamIsCapturing)(CUstream, int *) noexcept nogil
        CUresult (*cuThreadExchangeStreamCaptureMode)(int *) noexcept nogil
        CUresult (*cuPointerGetAttribute)(void *, int, CUdeviceptr) noexcept nogil
        CUresult (*cuEventCreate)(CUevent *, unsigned) noexcept nogil
        CUresult (*cuEventRecord)(CUevent, CUstream) noexcept nogil
        CUresult (*cuEventDestroy)(CUevent) noexcept nogil
        CUresult (*cuMemAllocHost)(void **, size_t) noexcept nogil
        CUresult (*cuMemFreeHost)(void *) noexcept nogil
        CUresult (*cuMemcpyHtoDAsync)(CUdeviceptr, const void *, size_t, CUstream) noexcept nogil
        CUresult (*cuMemsetD8Async)(CUdeviceptr, unsigned char, size_t, CUstream) noexcept nogil
        CUresult (*cuMemcpyDtoHAsync)(void *, CUdeviceptr, size_t, CUstream) noexcept nogil
        CUresult (*cuStreamBeginCapture)(CUstream, int) noexcept nogil
        CUresult (*cuStreamEndCapture)(CUstream, CUgraph *) noexcept nogil
        CUresult (*cuGraphGetNodes)(CUgraph, void *, size_t *) noexcept nogil
        CUresult (*cuGraphInstantiate)(CUgraph *, CUgraph, unsigned long long) noexcept nogil
        CUresult (*cuGraphLaunch)(CUgraph, CUstream) noexcept nogil
        CUresult (*cuGraphDestroy)(CUgraph) noexcept nogil
        CUresult (*cuGraphExecDestroy)(CUgraph) noexcept nogil
        CUresult (*cuDeviceGetDevResource)(CUdevice, void *, int) noexcept nogil
        CUresult (*cuDevResourceGenerateDesc)(void **, void *, unsigned) noexcept nogil
        CUresult (*cuGreenCtxCreate)(void **, void *, CUdevice, unsigned) noexcept nogil
        CUresult (*cuCtxFromGreenCtx)(CUcontext *, void *) noexcept nogil
        CUresult (*cuGreenCtxStreamCreate)(CUstream *, void *, unsigned, int) noexcept nogil
        int ready
        int forked_late
        unsigned generation
        bint simulated, has_graphs, has_green_contexts

cdef Driver *api

cdef int raise_error(CUresult result, const char *call) except -1
cdef int ensure_ready() except -1
cdef CUcontext retain_primary(object index) except NULL
cdef CUresult push_if_alive(CUcontext context) noexcept nogil
cdef CUcontext peek() except? NULL
cdef CUdevice device_of(CUcontext context) except -1
cpdef object life_of(size_t context)


cdef inline int check(CUresult result, const char *call) except -1:
    return 0 if result == CUDA_SUCCESS else raise_error(result, call)


cdef inline CUresult identify(CUcontext context, unsigned long long *serial) noexcept nogil:
    """Fails for a destroyed context. `serial` differs when a new one has taken its address."""
    cdef unsigned version
    if api.cuCtxGetId != NULL:
        return api.cuCtxGetId(context, serial)
    serial[0] = 0
    return api.cuCtxGetApiVersion(context, &version)


cdef inline int push(CUcontext context) except -1:
    return check(api.cuCtxPushCurrent(context), "cuCtxPushCurrent")


cdef inline int pop() except -1:
    cdef CUcontext popped
    return check(api.cuCtxPopCurrent(&popped), "cuCtxPopCurrent")


cdef inline void pop_anyhow() noexcept nogil:
    """For clean-up. Setting no context is the driver's second way to pop."""
    cdef CUcontext popped
    if api.cuCtxPopCurrent(&popped) != CUDA_SUCCESS:
        api.cuCtxSetCurrent(NULL)


cdef inline int get_current(CUcontext *context) except -1:
    return check(api.cuCtxGetCurrent(context), "cuCtxGetCurrent")


cdef inline int set_current(CUcontext context) except -1:
    return check(api.cuCtxSetCurrent(context), "cuCtxSetCurrent")
