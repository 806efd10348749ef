/* Kernels can be linked, loaded and looked up, but never launched, so no image is ever read.
 * The handle of a link, a module or a function is its context's. */
#include "simulator.h"

EXPORT CUresult cuLinkCreate(unsigned count, void *options, void *values, CUcontext *link) {
    NEEDS_CONTEXT(context);
    *link = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuLinkComplete(CUcontext link, const char **image, size_t *size) {
    NEEDS_CONTEXT(context);
    *image = "";
    *size = 1;
    return CUDA_SUCCESS;
}

ACCEPT(cuLinkAddData, NEEDS_CONTEXT(context))
ACCEPT(cuLinkDestroy, NEEDS_INIT)

EXPORT CUresult cuModuleLoadData(CUcontext *module, const char *image) {
    NEEDS_CONTEXT(context);
    *module = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoadDataEx(CUcontext *module, const char *image, unsigned count,
                                   void *options, void *values) {
    INJECTABLE;
    return cuModuleLoadData(module, image);
}

ACCEPT(cuModuleUnload, NEEDS_CONTEXT(context))

EXPORT CUresult cuModuleGetFunction(CUcontext *function, CUcontext module, const char *name) {
    NEEDS_CONTEXT(context);
    if (module != context) return CUDA_ERROR_INVALID_HANDLE;
    *function = module;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int *value, int attribute, CUcontext function) {
    enum { MAX_THREADS_PER_BLOCK = 0 };
    NEEDS_INIT;
    *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(void) {
    INJECTABLE;
    return CUDA_ERROR_NOT_SUPPORTED;
}
