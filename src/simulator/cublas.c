/* Stands in for libcublas: sgemm is computed on the host, and the rest is refused. */
#include <stdlib.h>

#include "simulator.h"

enum { SUCCESS = 0, NOT_INITIALIZED = 1, ALLOC_FAILED = 3, EXECUTION_FAILED = 13, NOT_SUPPORTED = 15 };
enum { POINTER_CONTEXT = 1 };

typedef struct { CUcontext context; int pointer_mode; } Handle;

CUresult cuCtxGetCurrent(CUcontext *context);
CUresult cuPointerGetAttribute(void *value, int attribute, CUdeviceptr address);

EXPORT int cublasCreate_v2(Handle **handle) {
    CUcontext context = NULL;
    if (cuCtxGetCurrent(&context) || !context) return NOT_INITIALIZED;
    if (!(*handle = calloc(1, sizeof **handle))) return ALLOC_FAILED;
    (*handle)->context = context;
    return SUCCESS;
}

EXPORT int cublasDestroy_v2(Handle *handle) {
    free(handle);
    return SUCCESS;
}

EXPORT int cublasSetStream_v2(Handle *handle, CUstream stream) { return SUCCESS; }
EXPORT int cublasSetAtomicsMode(Handle *handle, int mode) { return SUCCESS; }

EXPORT int cublasSetPointerMode_v2(Handle *handle, int mode) {
    handle->pointer_mode = mode;
    return SUCCESS;
}

EXPORT int cublasGetPointerMode_v2(Handle *handle, int *mode) {
    *mode = handle->pointer_mode;
    return SUCCESS;
}

static int belongs_to(const float *matrix, CUcontext context) {
    CUcontext owner = NULL;
    return !cuPointerGetAttribute(&owner, POINTER_CONTEXT, (uintptr_t)matrix) && owner == context;
}

static float element(const float *matrix, int transposed, size_t stride, size_t row, size_t column) {
    return transposed ? matrix[column + row * stride] : matrix[row + column * stride];
}

EXPORT int cublasSgemm_v2(Handle *handle, int turn_a, int turn_b, int m, int n, int k,
                          const float *alpha, const float *a, int a_stride, const float *b,
                          int b_stride, const float *beta, float *c, int c_stride) {
    CUcontext context = NULL;
    if (cuCtxGetCurrent(&context) || context != handle->context) return EXECUTION_FAILED;
    if (!belongs_to(a, context) || !belongs_to(b, context) || !belongs_to(c, context))
        return EXECUTION_FAILED;
    for (int column = 0; column < n; column++) {
        for (int row = 0; row < m; row++) {
            float sum = 0, *out = &c[row + (size_t)column * c_stride];
            for (int i = 0; i < k; i++)
                sum += element(a, turn_a, a_stride, row, i) * element(b, turn_b, b_stride, i, column);
            /* With beta 0, c is not read: it may hold NaN. */
            *out = *alpha * sum + (*beta == 0 ? 0 : *beta * *out);
        }
    }
    return SUCCESS;
}

#define REFUSE(name) \
    EXPORT int name(void) { return NOT_SUPPORTED; }
REFUSE(cublasSdot_v2) REFUSE(cublasDdot_v2) REFUSE(cublasDgemm_v2) REFUSE(cublasSgemv_v2)
REFUSE(cublasDgemv_v2) REFUSE(cublasSger_v2) REFUSE(cublasDger_v2) REFUSE(cublasSgemmBatched)
REFUSE(cublasDgemmBatched)
