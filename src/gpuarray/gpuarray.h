/* Makes a libgpuarray 0.7.5 or 0.7.6 context safe to use from any thread.
 * threadctx/_libraries/theano/DESIGN.md explains the faults that this cures. */
#ifndef THREADCTX_GPUARRAY_H
#define THREADCTX_GPUARRAY_H

#include <sys/types.h>

#include "../driver/loader.h"

/* The library's private context struct. tc_gpuarray_check verifies it before we write to it. */
typedef struct {
    const void *buffer_ops, *blas_ops, *comm_ops;
    void *blas_handle, *error;
    unsigned references;
    int flags;
    void *error_buffer, *copy_cache;
    char binary_id[64], debug_tag[8];
    CUcontext cuda;
    CUstream stream, copy_stream;
    void *free_blocks;
    size_t cache_size, max_cache_size;
    void *kernel_cache, *disk_cache;
    unsigned depth;
} GaContext;

/* Only the leading members. Recording alone reads past the second, and checks them first. */
typedef struct {
    void *address;
    GaContext *context;
    void *read_event, *write_event, *last_stream;
    unsigned references;
    int flags;
    size_t size;
} Buffer;

/* A bit of a context's `flags` that the library does not use. */
#define WAIT_BEFORE_READS 0x01000000

/* Returns NULL, or what is not as expected. `binary_id` is the one that pygpu reports. */
const char *tc_gpuarray_check(const GaContext *context, const char *binary_id);

/* Whether a leak has left this context, which is not shared yet, on some thread's stack. */
int tc_gpuarray_has_leaked(const GaContext *context);

void tc_gpuarray_share(const Driver *driver, GaContext *context);

/* Makes an OpenCL context's operations run one at a time. It has only the members up to
 * `debug_tag`, and every other function here is for CUDA. */
void tc_gpuarray_lock_opencl(GaContext *context);

/* A buffer of `context` over device memory that it does not own. */
void *tc_gpuarray_wrap_memory(GaContext *context, CUdeviceptr address, size_t size);
void tc_gpuarray_release(void *buffer);
void tc_gpuarray_release_kernel(void *kernel);

CUresult tc_gpuarray_alloc_pinned(GaContext *context, void **memory, size_t size);
void tc_gpuarray_free_pinned(GaContext *context, void *memory);

/* For a new context, which then owns the stream. */
void tc_gpuarray_replace_stream(GaContext *context, CUstream stream);

/* What a recording is asked during a call. Each answer is a pointer, or NULL for no. */
typedef enum { SPARE_BUFFER, KEEP_BUFFER, KEEP_KERNEL, UPLOAD_FROM, DOWNLOAD_TO } Question;
typedef struct {
    GaContext *context;
    void *owner;
    void *(*ask)(void *owner, Question question, void *subject, size_t size);
} Recorder;

/* It follows this thread's operations in a single-stream context, whose stream is being captured.
 * One thread has a copy, and so its context, for the whole of a call. */
extern __thread Recorder *tc_recorder;

/* Cached kernels keep their context, and so all its memory, alive. This drops them for good. */
void tc_gpuarray_stop_caching_kernels(GaContext *context);

#endif
