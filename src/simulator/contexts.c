/* Primary and private contexts, and each thread's stack of them. */
#include <pthread.h>
#include <stdlib.h>

#include "simulator.h"

static struct CUctx_st primaries[MAX_GPUS];
static unsigned long long last_serial;

static __thread struct { CUcontext *entries; size_t depth, room; } stack;
static pthread_key_t stack_key;

/* Other libraries' thread destructors may still call us after this. */
static void free_stack(void *entries) {
    free(entries);
    stack.entries = NULL;
    stack.depth = stack.room = 0;
}

__attribute__((constructor)) static void create_key(void) {
    pthread_key_create(&stack_key, free_stack);
}

static CUcontext top(void) { return stack.depth ? stack.entries[stack.depth - 1] : NULL; }

static CUresult push(CUcontext context) {
    if (stack.depth == stack.room) {
        size_t room = stack.room * 2 + 16;
        CUcontext *entries = realloc(stack.entries, room * sizeof *entries);
        if (!entries) return CUDA_ERROR_OUT_OF_MEMORY;
        pthread_setspecific(stack_key, entries);
        stack.entries = entries;
        stack.room = room;
    }
    stack.entries[stack.depth++] = context;
    return CUDA_SUCCESS;
}

static CUresult check_alive(CUcontext context) {
    if (!context) return CUDA_ERROR_INVALID_CONTEXT;
    return context->magic == CONTEXT_MAGIC && context->serial ? CUDA_SUCCESS
                                                              : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult context_of_stream(CUstream stream, CUcontext *context) {
    *context = (uintptr_t)stream > 2 ? stream->context : top();
    return check_alive(*context);
}

static void start(CUcontext context, CUdevice device) {
    context->magic = CONTEXT_MAGIC;
    context->device = device;
    context->serial = ++last_serial;
    announce_resource(CUPTI_CBID_RESOURCE_CONTEXT_CREATED, context);
}

static void stop(CUcontext context) {
    context->serial = 0;
    free_memory_of(context);
}

static int is_primary(CUcontext context) { return context == &primaries[context->device]; }

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEEDS_DEVICE(device);
    LOCKED;
    if (!primaries[device].serial && is_unavailable(device)) return CUDA_ERROR_DEVICE_UNAVAILABLE;
    CUcontext primary = *context = &primaries[device];
    primary->users++;
    if (!primary->serial) start(primary, device);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    NEEDS_DEVICE(device);
    LOCKED;
    if (!primaries[device].users) return CUDA_ERROR_INVALID_CONTEXT;
    if (!--primaries[device].users) stop(&primaries[device]);
    return CUDA_SUCCESS;
}
EXPORT CUresult cuDevicePrimaryCtxRelease(CUdevice) __attribute__((alias("cuDevicePrimaryCtxRelease_v2")));

EXPORT CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
    NEEDS_DEVICE(device);
    LOCKED;
    stop(&primaries[device]);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    NEEDS_DEVICE(device);
    LOCKED;
    *flags = primaries[device].flags;
    *active = primaries[device].serial != 0;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
    NEEDS_DEVICE(device);
    primaries[device].flags = flags;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxSetFlags(CUdevice device, unsigned flags) {
    NEEDS_DEVICE(device);
    if (primaries[device].serial) return CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE;
    primaries[device].flags = flags;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxCreate_v2(CUcontext *out, unsigned flags, CUdevice device) {
    NEEDS_DEVICE(device);
    CUcontext context = *out = calloc(1, sizeof *context);
    if (!context) return CUDA_ERROR_OUT_OF_MEMORY;
    context->users = 1;
    LOCKED;
    start(context, device);
    return push(context);
}

EXPORT CUresult cuCtxCreate_v4(CUcontext *out, void *parameters, unsigned flags, CUdevice device) {
    return parameters ? CUDA_ERROR_NOT_SUPPORTED : cuCtxCreate_v2(out, flags, device);
}

EXPORT CUresult cuCtxDestroy_v2(CUcontext context) {
    NEEDS_INIT;
    if (check_alive(context) || is_primary(context)) return CUDA_ERROR_INVALID_CONTEXT;
    LOCKED;
    stop(context);
    if (top() == context) stack.depth--;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxAttach(CUcontext *out, unsigned flags) {
    NEEDS_CONTEXT(context);
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    context->users += !is_primary(context);
    *out = context;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxDetach(CUcontext context) {
    NEEDS_CONTEXT(current);
    if (context != current) return CUDA_ERROR_INVALID_CONTEXT;
    int last = !is_primary(context) && !--context->users;
    return last ? cuCtxDestroy_v2(context) : CUDA_SUCCESS;
}

/* Like the real driver, this accepts a destroyed context. */
EXPORT CUresult cuCtxPushCurrent_v2(CUcontext context) {
    NEEDS_INIT;
    return context ? push(context) : CUDA_ERROR_INVALID_VALUE;
}

EXPORT CUresult cuCtxPopCurrent_v2(CUcontext *popped) {
    NEEDS_INIT;
    if (!stack.depth) return CUDA_ERROR_INVALID_CONTEXT;
    if (popped) *popped = top();
    stack.depth--;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxSetCurrent(CUcontext context) {
    NEEDS_INIT;
    if (stack.depth) stack.depth--;
    return context ? push(context) : CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetCurrent(CUcontext *context) {
    NEEDS_INIT;
    *context = top();
    return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(CUdevice *device) {
    NEEDS_INIT;
    if (!top()) return CUDA_ERROR_INVALID_CONTEXT;
    *device = top()->device;
    return CUDA_SUCCESS;
}

#if DRIVER_VERSION >= 12000
EXPORT CUresult cuCtxGetId(CUcontext context, unsigned long long *serial) {
    NEEDS_INIT;
    if (!context) context = top();
    TRY(check_alive(context));
    *serial = context->serial;
    return CUDA_SUCCESS;
}
#endif

EXPORT CUresult cuCtxGetApiVersion(CUcontext context, unsigned *version) {
    NEEDS_INIT;
    if (check_alive(context ? context : top())) return CUDA_ERROR_INVALID_CONTEXT;
    *version = 3020;
    return CUDA_SUCCESS;
}

ACCEPT(cuCtxSynchronize, NEEDS_CONTEXT(context))
