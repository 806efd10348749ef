/* Stands in for libcublas: sgemm is computed on the host, and the rest is refused. */
#include <stdlib.h>

#include "simulator.h"

enum {
    SUCCESS = 0,
    NOT_INITIALIZED = 1,
    ALLOC_FAILED = 3,
    EXECUTION_FAILED = 13,
    NOT_SUPPORTED = 15,
};

typedef struct { CUcontext context; CUstream stream; int pointer_mode; } Handle;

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

EXPORT int cublasSetStream_v2(Handle *handle, CUstream stream) {
    handle->stream = stream;
    return SUCCESS;
}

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
    cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, (uintptr_t)matrix);
    return owner == context;
}

static float element(const float *matrix, int transposed, size_t stride, size_t row,
                     size_t column) {
    return transposed ? matrix[column + row * stride] : matrix[row + column * stride];
}

typedef struct {
    CUcontext context;
    int turn_a, turn_b, m, n, k, a_stride, b_stride, c_stride;
    float alpha, beta;
    const float *a, *b;
    float *c;
} Product;

static CUresult multiply(const void *arguments) {
    const Product *p = arguments;
    if (!belongs_to(p->a, p->context) || !belongs_to(p->b, p->context) ||
        !belongs_to(p->c, p->context))
        return CUDA_ERROR_INVALID_VALUE;
    for (int column = 0; column < p->n; column++) {
        for (int row = 0; row < p->m; row++) {
            float sum = 0, *out = &p->c[row + (size_t)column * p->c_stride];
            for (int i = 0; i < p->k; i++)
                sum += element(p->a, p->turn_a, p->a_stride, row, i) *
                       element(p->b, p->turn_b, p->b_stride, i, column);
            /* With beta 0, c is not read: it may hold NaN. */
            *out = p->alpha * sum + (p->beta == 0 ? 0 : p->beta * *out);
        }
    }
    return CUDA_SUCCESS;
}

EXPORT int cublasSgemm_v2(Handle *handle, int turn_a, int turn_b, int m, int n, int k,
                          const float *alpha, const float *a, int a_stride, const float *b,
                          int b_stride, const float *beta, float *c, int c_stride) {
    CUcontext context = NULL;
    if (cuCtxGetCurrent(&context) || context != handle->context) return EXECUTION_FAILED;
    Product job = {context, turn_a, turn_b, m, n, k, a_stride, b_stride, c_stride,
                   *alpha,  *beta,  a,      b, c};
    return threadctx_sim_enqueue(handle->stream, multiply, &job, sizeof job) ? EXECUTION_FAILED
                                                                             : SUCCESS;
}

#define REFUSE(name) \
    EXPORT int name(void) { return NOT_SUPPORTED; }
REFUSE(cublasSdot_v2) REFUSE(cublasDdot_v2) REFUSE(cublasDgemm_v2) REFUSE(cublasSgemv_v2)
REFUSE(cublasDgemv_v2) REFUSE(cublasSger_v2) REFUSE(cublasDger_v2) REFUSE(cublasSgemmBatched)
REFUSE(cublasDgemmBatched)
