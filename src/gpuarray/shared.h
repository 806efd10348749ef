/* What the files for CUDA contexts have in common. */
#ifndef THREADCTX_GPUARRAY_SHARED_H
#define THREADCTX_GPUARRAY_SHARED_H

#include <sys/types.h>

#include "gpuarray.h"
#include "gpuarray_tables.h"

/* The library pushes only when `depth` leaves 0, and pops when it returns. Held this high it
 * does neither. Threads race on it and kernels leak it, so each call re-centres it if need be. */
#define HELD_DEPTH (1u << 30)

#define WAIT_BEFORE_READS 0x01000000 /* a bit of `flags` that the library does not use */

extern const Driver *driver;
extern BufferOps real_buffer;

/* While this thread is recording in a context, the others take the library's place. */
int is_recording(const GaContext *context);
void *record_alloc(GaContext *context, size_t size, void *data, int flags);
int record_write(Buffer *to, size_t at, void *from, size_t size);
int record_read(void *to, Buffer *from, size_t at, size_t size);
void record_kernel(Kernel *kernel);

#define is_held(context) ((context)->depth - HELD_DEPTH / 2 <= HELD_DEPTH)

/* Returns whether it pushed. If it cannot, the library's own call reports the driver's error. */
static inline int enter(GaContext *context) {
    CUcontext current;
    if (!context) return 0;
    if (!is_held(context)) tc_gpuarray_share(driver, context);
    if (driver->cuCtxGetCurrent(&current) == CUDA_SUCCESS && current == context->cuda) return 0;
    return driver->cuCtxPushCurrent(context->cuda) == CUDA_SUCCESS;
}

static inline void leave(const int *pushed) {
    CUcontext popped;
    if (*pushed) driver->cuCtxPopCurrent(&popped);
}

#define BIND(context) const int pushed __attribute__((cleanup(leave), unused)) = enter(context)

#endif
