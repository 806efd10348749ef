/* Follows one call in a single-stream libgpuarray context, while its stream is captured.
 *
 * A graph holds addresses. So the recording keeps every buffer and kernel that the call used, and
 * gives each copy from or to the host a place in pinned memory.
 */
#ifndef THREADCTX_RECORDING_H
#define THREADCTX_RECORDING_H

#include "gpuarray.h"

typedef struct {
    void **items;
    size_t count;
} List;

/* The call wanted these bytes at `host`. Each launch leaves them at `pinned`. */
typedef struct {
    void *host;
    size_t size;
    char *pinned;
} Download;

typedef struct {
    GaContext *context;
    char *inputs; /* pinned; what the call uploads from here is uploaded afresh by each launch */
    size_t input_size;
    size_t size; /* the bytes of its buffers and slabs */
    List buffers, kernels, slabs, downloads;
    char *room; /* what is left of the last slab */
    size_t room_size;
    CUresult failure;
} Recording;

/* `recording` starts as zeros, and must be freed even if this fails. */
CUresult tc_recording_prepare(Recording *recording, GaContext *context, size_t input_size);
void tc_recording_free(Recording *recording);

/* Makes this thread's operations go to `recording`, or with NULL to none. Returns the last. */
Recording *tc_recording_swap(Recording *recording);

/* Where kernels report a bad index. It is host memory. */
int *tc_gpuarray_index_flag(GaContext *context);

/* For a new context, which then owns the stream. */
void tc_gpuarray_replace_stream(GaContext *context, CUstream stream);

#endif
