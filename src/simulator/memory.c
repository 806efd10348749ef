/* Device memory is host memory that belongs to a context. Copies finish before they return. */
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

#define ALIGNMENT 256

typedef struct { CUdeviceptr start; size_t size; CUcontext context; int on_host; } Block;

static Block *blocks; /* sorted by address */
static size_t block_count, block_room;
static size_t used[MAX_GPUS];

static size_t blocks_up_to(CUdeviceptr address) {
    size_t low = 0, high = block_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (blocks[middle].start <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* Finds the allocation that holds the whole range. */
static CUresult find(CUdeviceptr address, size_t size, Block *found) {
    lock();
    size_t count = blocks_up_to(address);
    if (count) *found = blocks[count - 1];
    unlock();
    int inside = count && size <= found->size && address - found->start <= found->size - size;
    return inside ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static int record(Block block) {
    if (!block.on_host && block.size > GPU_MEMORY - used[block.context->device]) return 0;
    if (block_count == block_room) {
        Block *larger = realloc(blocks, (block_room * 2 + 64) * sizeof *blocks);
        if (!larger) return 0;
        blocks = larger;
        block_room = block_room * 2 + 64;
    }
    size_t place = blocks_up_to(block.start);
    memmove(blocks + place + 1, blocks + place, (block_count++ - place) * sizeof *blocks);
    blocks[place] = block;
    if (!block.on_host) used[block.context->device] += block.size;
    return 1;
}

static CUresult allocate(void **memory, size_t size, CUcontext context, int on_host) {
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    if (size > GPU_MEMORY || posix_memalign(memory, ALIGNMENT, size))
        return CUDA_ERROR_OUT_OF_MEMORY;
    lock();
    int recorded = record((Block){(uintptr_t)*memory, size, context, on_host});
    unlock();
    if (!recorded) free(*memory);
    return recorded ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

static void discard(size_t place) {
    Block block = blocks[place];
    if (!block.on_host) used[block.context->device] -= block.size;
    free((void *)(uintptr_t)block.start);
    memmove(blocks + place, blocks + place + 1, (--block_count - place) * sizeof *blocks);
}

static CUresult release(CUdeviceptr address) {
    lock();
    size_t count = blocks_up_to(address);
    int known = count && blocks[count - 1].start == address;
    if (known) discard(count - 1);
    unlock();
    return known || !address ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

void free_memory_of(CUcontext context) {
    for (size_t place = block_count; place-- > 0;)
        if (blocks[place].context == context) discard(place);
}

EXPORT CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    NEEDS_CONTEXT(context);
    void *memory;
    TRY(allocate(&memory, size, context, 0));
    *address = (uintptr_t)memory;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAllocHost_v2(void **memory, size_t size) {
    NEEDS_CONTEXT(context);
    return allocate(memory, size, context, 1);
}

EXPORT CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
    NEEDS_CONTEXT(context);
    return allocate(memory, size, context, 1);
}

EXPORT CUresult cuMemFree_v2(CUdeviceptr address) {
    NEEDS_INIT;
    return release(address);
}

EXPORT CUresult cuMemFreeHost(void *memory) {
    NEEDS_INIT;
    return release((uintptr_t)memory);
}

EXPORT CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
    NEEDS_CONTEXT(context);
    lock();
    *available = GPU_MEMORY - used[context->device];
    unlock();
    *total = GPU_MEMORY;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuMemGetAddressRange_v2(CUdeviceptr *start, size_t *size, CUdeviceptr address) {
    NEEDS_CONTEXT(context);
    Block block;
    if (find(address, 1, &block)) return CUDA_ERROR_NOT_FOUND;
    if (start) *start = block.start;
    if (size) *size = block.size;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuPointerGetAttribute(void *value, int attribute, CUdeviceptr address) {
    enum { CONTEXT = 1, MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
    NEEDS_INIT;
    Block block;
    TRY(find(address, 1, &block));
    if (attribute == CONTEXT) *(CUcontext *)value = block.context;
    else if (attribute == MEMORY_TYPE) *(unsigned *)value = block.on_host ? 1 : 2;
    else if (attribute == DEVICE_ORDINAL) *(int *)value = block.context->device;
    else return CUDA_ERROR_NOT_SUPPORTED;
    return CUDA_SUCCESS;
}

enum { HOST, DEVICE };

static CUresult copy(uintptr_t to, int to_side, uintptr_t from, int from_side, size_t size) {
    Block block;
    if (!size) return CUDA_SUCCESS;
    if (to_side == DEVICE) TRY(find(to, size, &block));
    if (from_side == DEVICE) TRY(find(from, size, &block));
    memmove((void *)to, (void *)from, size);
    return CUDA_SUCCESS;
}

typedef struct { uintptr_t to, from; int to_side, from_side; size_t size; } Copy;

static CUresult do_copy(const void *arguments) {
    const Copy *job = arguments;
    return copy(job->to, job->to_side, job->from, job->from_side, job->size);
}

#define DEFINE_COPY(direction, to_side, from_side)                                         \
    EXPORT CUresult cuMemcpy##direction##_v2(uintptr_t to, uintptr_t from, size_t size) {  \
        NEEDS_CONTEXT(context);                                                            \
        return copy(to, to_side, from, from_side, size);                                   \
    }                                                                                      \
    EXPORT CUresult cuMemcpy##direction##Async_v2(uintptr_t to, uintptr_t from, size_t size, \
                                                  CUstream stream) {                       \
        NEEDS_STREAM(stream, context);                                                     \
        Copy job = {to, from, to_side, from_side, size};                                   \
        return threadctx_sim_enqueue(stream, do_copy, &job, sizeof job);                   \
    }
DEFINE_COPY(HtoD, DEVICE, HOST)
DEFINE_COPY(DtoH, HOST, DEVICE)
DEFINE_COPY(DtoD, DEVICE, DEVICE)

EXPORT CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                                  CUcontext from_context, size_t size, CUstream stream) {
    NEEDS_STREAM(stream, context);
    return copy(to, DEVICE, from, DEVICE, size);
}

EXPORT CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                             CUcontext from_context, size_t size) {
    NEEDS_CONTEXT(context);
    return copy(to, DEVICE, from, DEVICE, size);
}

static CUresult fill(CUdeviceptr to, const void *value, size_t width, size_t count) {
    Block block;
    if (count) TRY(find(to, count * width, &block));
    for (size_t i = 0; i < count; i++) memcpy((char *)(uintptr_t)to + i * width, value, width);
    return CUDA_SUCCESS;
}

typedef struct { CUdeviceptr to; uint32_t value; size_t width, count; } Fill;

static CUresult do_fill(const void *arguments) {
    const Fill *job = arguments;
    return fill(job->to, &job->value, job->width, job->count);
}

#define DEFINE_FILL(bits)                                                                    \
    EXPORT CUresult cuMemsetD##bits##_v2(CUdeviceptr to, uint##bits##_t value, size_t count) { \
        NEEDS_CONTEXT(context);                                                              \
        return fill(to, &value, sizeof value, count);                                        \
    }                                                                                        \
    EXPORT CUresult cuMemsetD##bits##Async(CUdeviceptr to, uint##bits##_t value, size_t count, \
                                           CUstream stream) {                                \
        NEEDS_STREAM(stream, context);                                                       \
        Fill job = {to, value, sizeof value, count};                                         \
        return threadctx_sim_enqueue(stream, do_fill, &job, sizeof job);                     \
    }
DEFINE_FILL(8)
DEFINE_FILL(16)
DEFINE_FILL(32)
