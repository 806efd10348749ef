/* Kernels can be linked, loaded and looked up, but never launched. An image is only text. */
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

typedef struct { char *image; size_t size; } Link;
typedef struct { CUcontext context; char *image; } Module;

EXPORT CUresult cuLinkCreate(unsigned count, void *options, void *values, Link **link) {
    NEEDS_CONTEXT(context);
    return (*link = calloc(1, sizeof **link)) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

EXPORT CUresult cuLinkAddData(Link *link, int kind, const char *data, size_t size, const char *name,
                              unsigned count, void *options, void *values) {
    NEEDS_CONTEXT(context);
    size = strnlen(data, size);
    char *image = realloc(link->image, link->size + size + 1);
    if (!image) return CUDA_ERROR_OUT_OF_MEMORY;
    memcpy(image + link->size, data, size);
    link->image = image;
    link->size += size;
    image[link->size] = '\0';
    return CUDA_SUCCESS;
}

EXPORT CUresult cuLinkComplete(Link *link, void **image, size_t *size) {
    NEEDS_CONTEXT(context);
    if (!link->image) return CUDA_ERROR_INVALID_VALUE;
    *image = link->image;
    *size = link->size + 1;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuLinkDestroy(Link *link) {
    NEEDS_INIT;
    free(link->image);
    free(link);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoadData(Module **module, const char *image) {
    NEEDS_CONTEXT(context);
    size_t size = strlen(image) + 1;
    if (!(*module = malloc(sizeof **module + size))) return CUDA_ERROR_OUT_OF_MEMORY;
    **module = (Module){context, memcpy(*module + 1, image, size)};
    return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoadDataEx(Module **module, const char *image, unsigned count, void *options,
                                   void *values) {
    INJECTABLE;
    return cuModuleLoadData(module, image);
}

EXPORT CUresult cuModuleUnload(Module *module) {
    NEEDS_CONTEXT(context);
    free(module);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(Module **function, Module *module, const char *name) {
    NEEDS_CONTEXT(context);
    if (module->context != context) return CUDA_ERROR_INVALID_HANDLE;
    /* A binary image ends at its first zero here, so its names are unknown. */
    if (module->image[0] != '\x7f' && !strstr(module->image, name)) return CUDA_ERROR_NOT_FOUND;
    *function = module;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int *value, int attribute, Module *function) {
    enum { MAX_THREADS_PER_BLOCK = 0 };
    NEEDS_INIT;
    *value = attribute == MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(void) {
    INJECTABLE;
    return CUDA_ERROR_NOT_SUPPORTED;
}
