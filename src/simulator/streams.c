/* Streams and events. All work is done at once, so only their ownership is checked. */
#include <stdlib.h>

#include "simulator.h"

struct CUevent_st { CUcontext context; };

EXPORT CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEEDS_CONTEXT(context);
    if (!(*stream = calloc(1, sizeof **stream))) return CUDA_ERROR_OUT_OF_MEMORY;
    (*stream)->context = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamDestroy_v2(CUstream stream) {
    NEEDS_INIT;
    if ((uintptr_t)stream <= 2) return CUDA_ERROR_INVALID_HANDLE;
    free(stream);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamGetCtx(CUstream stream, CUcontext *owner) {
    NEEDS_STREAM(stream, context);
    *owner = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamQuery(CUstream stream) {
    NEEDS_STREAM(stream, context);
    return refuse_if_capturing(stream);
}

EXPORT CUresult cuStreamSynchronize(CUstream stream) {
    NEEDS_STREAM(stream, context);
    return refuse_if_capturing(stream);
}

EXPORT CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    NEEDS_STREAM(stream, context);
    return event ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

EXPORT CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEEDS_CONTEXT(context);
    if (!(*event = malloc(sizeof **event))) return CUDA_ERROR_OUT_OF_MEMORY;
    (*event)->context = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuEventDestroy_v2(CUevent event) {
    NEEDS_INIT;
    free(event);
    return event ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

EXPORT CUresult cuEventRecord(CUevent event, CUstream stream) {
    NEEDS_STREAM(stream, context);
    return event && event->context == context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

EXPORT CUresult cuEventSynchronize(CUevent event) {
    NEEDS_INIT;
    return event ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}
EXPORT CUresult cuEventQuery(CUevent) __attribute__((alias("cuEventSynchronize")));

/* CUDA 12.4 can make a green context, but no stream in one. */
#if DRIVER_VERSION == 12040
ACCEPT(cuDeviceGetDevResource, NEEDS_INIT)
ACCEPT(cuDevResourceGenerateDesc, NEEDS_INIT)

EXPORT CUresult cuGreenCtxCreate(void **green, void *description, CUdevice device, unsigned flags) {
    NEEDS_CONTEXT(context);
    *green = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxFromGreenCtx(CUcontext *context, void *green) {
    NEEDS_INIT;
    *context = green;
    return CUDA_SUCCESS;
}
#endif
