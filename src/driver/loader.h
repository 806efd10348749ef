/* Opens the CUDA driver lazily, and tracks what a fork has done to it. */
#ifndef THREADCTX_LOADER_H
#define THREADCTX_LOADER_H

#include "cuda_types.h"

/* X(field, exported symbol, parameters) */
#define TC_REQUIRED_CALLS(X)                                                                  \
    X(cuInit, "cuInit", (unsigned))                                                           \
    X(cuDriverGetVersion, "cuDriverGetVersion", (int *))                                      \
    X(cuGetErrorName, "cuGetErrorName", (CUresult, const char **))                            \
    X(cuGetErrorString, "cuGetErrorString", (CUresult, const char **))                        \
    X(cuDeviceGetCount, "cuDeviceGetCount", (int *))                                          \
    X(cuDeviceGetName, "cuDeviceGetName", (char *, int, CUdevice))                            \
    X(cuDeviceGetUuid, "cuDeviceGetUuid", (char *, CUdevice))                                 \
    X(cuDeviceGetPCIBusId, "cuDeviceGetPCIBusId", (char *, int, CUdevice))                    \
    X(cuDeviceTotalMem, "cuDeviceTotalMem_v2", (size_t *, CUdevice))                          \
    X(cuDevicePrimaryCtxRetain, "cuDevicePrimaryCtxRetain", (CUcontext *, CUdevice))          \
    X(cuDevicePrimaryCtxGetState, "cuDevicePrimaryCtxGetState", (CUdevice, unsigned *, int *)) \
    X(cuCtxGetCurrent, "cuCtxGetCurrent", (CUcontext *))                                      \
    X(cuCtxSetCurrent, "cuCtxSetCurrent", (CUcontext))                                        \
    X(cuCtxPushCurrent, "cuCtxPushCurrent_v2", (CUcontext))                                   \
    X(cuCtxPopCurrent, "cuCtxPopCurrent_v2", (CUcontext *))                                   \
    X(cuCtxGetDevice, "cuCtxGetDevice", (CUdevice *))                                         \
    X(cuCtxGetApiVersion, "cuCtxGetApiVersion", (CUcontext, unsigned *))                      \
    X(cuCtxSynchronize, "cuCtxSynchronize", (void))                                           \
    X(cuStreamCreate, "cuStreamCreate", (CUstream *, unsigned))                               \
    X(cuStreamQuery, "cuStreamQuery", (CUstream))                                             \
    X(cuStreamSynchronize, "cuStreamSynchronize", (CUstream))                                 \
    X(cuStreamWaitEvent, "cuStreamWaitEvent", (CUstream, CUevent, unsigned))                  \
    X(cuPointerGetAttribute, "cuPointerGetAttribute", (void *, int, CUdeviceptr))             \
    X(cuStreamGetCtx, "cuStreamGetCtx", (CUstream, CUcontext *))                              \
    X(cuEventCreate, "cuEventCreate", (CUevent *, unsigned))                                  \
    X(cuEventRecord, "cuEventRecord", (CUevent, CUstream))                                    \
    X(cuEventDestroy, "cuEventDestroy_v2", (CUevent))

/* NULL on drivers older than 10.0, 10.1, 11.0, 11.4, 12.0 and 12.4. */
#define TC_OPTIONAL_CALLS(X)                                                               \
    X(cuStreamIsCapturing, "cuStreamIsCapturing", (CUstream, int *))                       \
    X(cuThreadExchangeStreamCaptureMode, "cuThreadExchangeStreamCaptureMode", (int *))     \
    X(cuDevicePrimaryCtxSetFlags, "cuDevicePrimaryCtxSetFlags_v2", (CUdevice, unsigned))   \
    X(cuDeviceGetUuid_v2, "cuDeviceGetUuid_v2", (char *, CUdevice))                        \
    X(cuCtxGetId, "cuCtxGetId", (CUcontext, unsigned long long *))                         \
    X(cuStreamGetGreenCtx, "cuStreamGetGreenCtx", (CUstream, void **))

/* Each of the groups below is used only if all of its calls exist. Graphs need CUDA 11.4. */
#define TC_GRAPH_CALLS(X)                                                                      \
    X(cuStreamDestroy, "cuStreamDestroy_v2", (CUstream))                                       \
    X(cuMemAllocHost, "cuMemAllocHost_v2", (void **, size_t))                                  \
    X(cuMemFreeHost, "cuMemFreeHost", (void *))                                                \
    X(cuMemcpyHtoDAsync, "cuMemcpyHtoDAsync_v2", (CUdeviceptr, const void *, size_t, CUstream)) \
    X(cuMemcpyDtoHAsync, "cuMemcpyDtoHAsync_v2", (void *, CUdeviceptr, size_t, CUstream))      \
    X(cuMemsetD8Async, "cuMemsetD8Async", (CUdeviceptr, unsigned char, size_t, CUstream))      \
    X(cuStreamBeginCapture, "cuStreamBeginCapture_v2", (CUstream, int))                        \
    X(cuStreamEndCapture, "cuStreamEndCapture", (CUstream, CUgraph *))                         \
    X(cuGraphGetNodes, "cuGraphGetNodes", (CUgraph, CUgraphNode *, size_t *))                  \
    X(cuGraphDestroy, "cuGraphDestroy", (CUgraph))                                             \
    X(cuGraphLaunch, "cuGraphLaunch", (CUgraph, CUstream))                                     \
    X(cuGraphExecDestroy, "cuGraphExecDestroy", (CUgraph))                                     \
    X(cuGraphInstantiate, "cuGraphInstantiateWithFlags", (CUgraph *, CUgraph, unsigned long long))

/* The priorities of a graph's kernels need CUDA 12.0. */
#define TC_PRIORITY_CALLS(X)                                                      \
    X(cuCtxGetStreamPriorityRange, "cuCtxGetStreamPriorityRange", (int *, int *)) \
    X(cuGraphNodeGetType, "cuGraphNodeGetType", (CUgraphNode, int *))             \
    X(cuGraphKernelNodeSetAttribute, "cuGraphKernelNodeSetAttribute",             \
      (CUgraphNode, int, const CUlaunchAttributeValue *))                         \
    X(cuGraphKernelNodeGetParams, "cuGraphKernelNodeGetParams_v2", (CUgraphNode, CUkernelNodeParams *))

/* Streams of green contexts need CUDA 12.5. */
#define TC_GREEN_CALLS(X)                                                                  \
    X(cuDeviceGetDevResource, "cuDeviceGetDevResource", (CUdevice, void *, int))           \
    X(cuDevResourceGenerateDesc, "cuDevResourceGenerateDesc", (void **, void *, unsigned)) \
    X(cuGreenCtxCreate, "cuGreenCtxCreate", (void **, void *, CUdevice, unsigned))         \
    X(cuCtxFromGreenCtx, "cuCtxFromGreenCtx", (CUcontext *, void *))                       \
    X(cuGreenCtxStreamCreate, "cuGreenCtxStreamCreate", (CUstream *, void *, unsigned, int))

#define TC_LATER_CALLS(X) TC_OPTIONAL_CALLS(X) TC_GRAPH_CALLS(X) TC_PRIORITY_CALLS(X) TC_GREEN_CALLS(X)

typedef struct {
#define TC_FIELD(field, symbol, parameters) CUresult(*field) parameters;
    TC_REQUIRED_CALLS(TC_FIELD)
    TC_LATER_CALLS(TC_FIELD)
#undef TC_FIELD
    _Atomic int loaded;
    _Atomic int ready;       /* our cuInit succeeded in this very process */
    _Atomic int forked_late; /* known to be a child of a process that had initialised CUDA */
    unsigned generation;     /* counts forks */
    int simulated, has_graphs, has_priorities, has_green_contexts;
} Driver;

Driver *tc_driver(void);

/* Opens the driver. Returns NULL, or why it could not. */
const char *tc_load(void);

/* Whether something has opened the driver already; if so, the table is usable. */
int tc_attach(void);

CUresult tc_initialize(void);

int tc_is_a_fork(void);

/* Whether CUDA was initialised before a fork that led to this process. Initialises nothing. */
int tc_forked_late(void);

/* Whether reading at this address would not fault. */
int tc_is_mapped(uintptr_t address);

/* Returns the flags to instantiate the graph with. */
unsigned long long tc_put_small_kernels_first(const Driver *driver, CUgraph graph, size_t nodes);

#endif
