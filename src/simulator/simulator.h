/* A stand-in for the CUDA driver: real bookkeeping and host memory, but no kernels.
 * tests/testing/simulator/test_driver_behaviour.py holds it to the real driver's behaviour. */
#ifndef THREADCTX_SIMULATOR_H
#define THREADCTX_SIMULATOR_H

#include "../driver/cupti_types.h"

#define EXPORT __attribute__((visibility("default")))
#define MAX_GPUS 8
#define GPU_MEMORY ((size_t)16 << 30)
#define CONTEXT_MAGIC 0x74637478u

/* Never freed, so that a stale handle can be recognised. */
struct CUctx_st {
    unsigned magic;
    CUdevice device;
    _Atomic unsigned users, flags;
    _Atomic unsigned long long serial; /* 0 once destroyed */
};

struct CUstream_st {
    CUcontext context;
    CUgraph capture; /* or NULL */
};

#define TRY(call)                    \
    do {                             \
        CUresult failure = (call);   \
        if (failure) return failure; \
    } while (0)

/* Every entry point starts with one of these. */
#define INJECTABLE TRY(injected(__func__))
#define NEEDS_INIT \
    INJECTABLE;    \
    if (!is_initialized()) return CUDA_ERROR_NOT_INITIALIZED
#define NEEDS_DEVICE(device) \
    NEEDS_INIT;              \
    if ((device) < 0 || (device) >= device_count()) return CUDA_ERROR_INVALID_DEVICE
#define NEEDS_STREAM(stream, context) \
    NEEDS_INIT;                       \
    CUcontext context;                \
    TRY(context_of_stream(stream, &context))
#define NEEDS_CONTEXT(context) NEEDS_STREAM(NULL, context)

/* Defines a call that has nothing to do once its needs are met. */
#define ACCEPT(name, needs)      \
    EXPORT CUresult name(void) { \
        needs;                   \
        return CUDA_SUCCESS;     \
    }

/* Holds the simulator's one lock until the block ends. */
#define LOCKED __attribute__((cleanup(unlock))) int held = lock()
int lock(void);
void unlock(int *held);

CUresult injected(const char *call);
int is_initialized(void);
int device_count(void);
int is_unavailable(CUdevice device);

/* The default streams belong to the current context; others carry their own. */
CUresult context_of_stream(CUstream stream, CUcontext *context);

/* Does `work` now or, if the stream is being captured, at each launch. `arguments` is copied. */
typedef CUresult (*Work)(const void *arguments);
EXPORT CUresult threadctx_sim_enqueue(CUstream stream, Work work, const void *arguments,
                                      size_t size);
CUresult refuse_if_capturing(CUstream stream);

void free_memory_of(CUcontext context); /* with the lock held */

/* To CUPTI's subscriber. The first is called with the lock held, so that a subscriber that could
 * deadlock on the real driver does so here too. */
void announce_resource(uint32_t id, CUcontext context);
void announce_init_result(CUresult result);

#endif
