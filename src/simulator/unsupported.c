/* Calls that PyCUDA and pygpu need in order to load, and that the simulator refuses. */
#include "simulator.h"

#define REFUSE(name) \
    EXPORT CUresult name(void) { return CUDA_ERROR_NOT_SUPPORTED; }

REFUSE(cuArray3DCreate_v2) REFUSE(cuArray3DGetDescriptor_v2) REFUSE(cuArrayCreate_v2)
REFUSE(cuArrayDestroy) REFUSE(cuArrayGetDescriptor_v2) REFUSE(cuCtxDisablePeerAccess)
REFUSE(cuCtxEnablePeerAccess) REFUSE(cuCtxGetCacheConfig) REFUSE(cuCtxGetLimit)
REFUSE(cuCtxGetSharedMemConfig) REFUSE(cuCtxSetCacheConfig) REFUSE(cuCtxSetLimit)
REFUSE(cuCtxSetSharedMemConfig) REFUSE(cuDeviceCanAccessPeer) REFUSE(cuDeviceGetByPCIBusId)
REFUSE(cuEventElapsedTime) REFUSE(cuEventElapsedTime_v2) REFUSE(cuFuncSetAttribute)
REFUSE(cuFuncSetBlockShape) REFUSE(cuFuncSetCacheConfig) REFUSE(cuFuncSetSharedSize)
REFUSE(cuIpcCloseMemHandle) REFUSE(cuIpcGetEventHandle) REFUSE(cuIpcGetMemHandle)
REFUSE(cuIpcOpenEventHandle) REFUSE(cuIpcOpenMemHandle) REFUSE(cuIpcOpenMemHandle_v2)
REFUSE(cuLaunch) REFUSE(cuLaunchGrid) REFUSE(cuLaunchGridAsync) REFUSE(cuLinkAddData_v2)
REFUSE(cuLinkAddFile_v2) REFUSE(cuLinkCreate_v2) REFUSE(cuMemAllocManaged)
REFUSE(cuMemAllocPitch_v2) REFUSE(cuMemHostGetDevicePointer_v2) REFUSE(cuMemHostGetFlags)
REFUSE(cuMemHostRegister_v2) REFUSE(cuMemHostUnregister) REFUSE(cuMemcpy2DAsync_v2)
REFUSE(cuMemcpy2DUnaligned_v2) REFUSE(cuMemcpy2D_v2) REFUSE(cuMemcpy3DAsync_v2)
REFUSE(cuMemcpy3DPeer) REFUSE(cuMemcpy3DPeerAsync) REFUSE(cuMemcpy3D_v2) REFUSE(cuMemcpyAtoA_v2)
REFUSE(cuMemcpyAtoD_v2) REFUSE(cuMemcpyAtoH_v2) REFUSE(cuMemcpyDtoA_v2) REFUSE(cuMemcpyHtoA_v2)
REFUSE(cuMemsetD2D16Async) REFUSE(cuMemsetD2D16_v2) REFUSE(cuMemsetD2D32Async)
REFUSE(cuMemsetD2D32_v2) REFUSE(cuMemsetD2D8Async) REFUSE(cuMemsetD2D8_v2)
REFUSE(cuModuleGetGlobal_v2) REFUSE(cuModuleGetSurfRef) REFUSE(cuModuleGetTexRef)
REFUSE(cuModuleLoad) REFUSE(cuParamSetSize) REFUSE(cuParamSetTexRef) REFUSE(cuParamSetf)
REFUSE(cuParamSeti) REFUSE(cuParamSetv) REFUSE(cuProfilerInitialize) REFUSE(cuProfilerStart)
REFUSE(cuProfilerStop) REFUSE(cuStreamAttachMemAsync) REFUSE(cuSurfRefGetArray)
REFUSE(cuSurfRefSetArray) REFUSE(cuTexRefCreate) REFUSE(cuTexRefDestroy)
REFUSE(cuTexRefGetAddressMode) REFUSE(cuTexRefGetAddress_v2) REFUSE(cuTexRefGetArray)
REFUSE(cuTexRefGetFilterMode) REFUSE(cuTexRefGetFlags) REFUSE(cuTexRefGetFormat)
REFUSE(cuTexRefSetAddress2D_v3) REFUSE(cuTexRefSetAddressMode) REFUSE(cuTexRefSetAddress_v2)
REFUSE(cuTexRefSetArray) REFUSE(cuTexRefSetFilterMode) REFUSE(cuTexRefSetFlags)
REFUSE(cuTexRefSetFormat)
