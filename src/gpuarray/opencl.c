/* An OpenCL buffer keeps its last event in an unguarded field, and copies run without the GIL. So
 * two threads that only read one buffer can both release that event. A lock stops that. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>

#include "gpuarray_tables.h"

#define LOCK_COUNT 61 /* a context has no room for a lock, so its address picks one */

static pthread_mutex_t locks[LOCK_COUNT];
static BufferOps real_buffer, our_buffer;
static BlasOps real_blas, our_blas;

static void reset_locks(void) {
    pthread_mutexattr_t recursive;
    pthread_mutexattr_init(&recursive);
    pthread_mutexattr_settype(&recursive, PTHREAD_MUTEX_RECURSIVE);
    for (int each = 0; each < LOCK_COUNT; each++) pthread_mutex_init(&locks[each], &recursive);
    pthread_mutexattr_destroy(&recursive);
}

/* Safe to wait for with the GIL held, since no operation needs the GIL to finish. */
static pthread_mutex_t *lock(const GaContext *context) {
    pthread_mutex_t *chosen = &locks[(uintptr_t)context % LOCK_COUNT];
    pthread_mutex_lock(chosen);
    return chosen;
}

static void unlock(pthread_mutex_t *const *held) { pthread_mutex_unlock(*held); }

#define GUARD(context) pthread_mutex_t *const held __attribute__((cleanup(unlock))) = lock(context)

BUFFER_OPS(DEFINE_BUFFER, SKIP)
BLAS_OPS(DEFINE_BLAS, SKIP)

void tc_gpuarray_lock_opencl(GaContext *context) {
    if (!our_buffer.alloc) {
        reset_locks();
        pthread_atfork(NULL, NULL, reset_locks); /* a child still frees its parent's arrays */
        our_buffer = real_buffer = *(const BufferOps *)context->buffer_ops;
        BUFFER_OPS(INSTALL_BUFFER, SKIP)
    }
    if (context->blas_ops && !our_blas.setup) {
        our_blas = real_blas = *(const BlasOps *)context->blas_ops;
        BLAS_OPS(INSTALL_BLAS, SKIP)
    }
    __atomic_store_n(&context->buffer_ops, &our_buffer, __ATOMIC_SEQ_CST);
    if (context->blas_ops) context->blas_ops = &our_blas;
}
