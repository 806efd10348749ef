/* Device memory is host memory that belongs to a context. Copies finish before they return. */
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

enum { ALIGNMENT = 256 };
enum { HOST = 1, DEVICE = 2 }; /* as CUmemorytype */

typedef struct { uintptr_t start; size_t size; CUcontext context; int side; } Block;

static Block *blocks; /* sorted by address */
static size_t block_count;
static size_t used[MAX_GPUS];

static size_t blocks_up_to(uintptr_t address) {
    size_t low = 0, high = block_count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (blocks[middle].start <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

/* Finds the allocation that holds the whole range. */
static CUresult find(uintptr_t address, size_t size, Block *found) {
    LOCKED;
    size_t count = blocks_up_to(address);
    if (count) *found = blocks[count - 1];
    int inside = count && size <= found->size && address - found->start <= found->size - size;
    return inside ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult allocate(void **memory, size_t size, CUcontext context, int side) {
    if (!size) return CUDA_ERROR_INVALID_VALUE;
    LOCKED;
    Block *larger = realloc(blocks, (block_count + 1) * sizeof *blocks);
    if (!larger) return CUDA_ERROR_OUT_OF_MEMORY;
    blocks = larger;
    size_t room = GPU_MEMORY - (side == DEVICE ? used[context->device] : 0);
    if (size > room || posix_memalign(memory, ALIGNMENT, size)) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t place = blocks_up_to((uintptr_t)*memory);
    memmove(blocks + place + 1, blocks + place, (block_count++ - place) * sizeof *blocks);
    blocks[place] = (Block){(uintptr_t)*memory, size, context, side};
    if (side == DEVICE) used[context->device] += size;
    return CUDA_SUCCESS;
}

static void discard(size_t place) {
    Block block = blocks[place];
    if (block.side == DEVICE) used[block.context->device] -= block.size;
    free((void *)block.start);
    memmove(blocks + place, blocks + place + 1, (--block_count - place) * sizeof *blocks);
}

static CUresult release(uintptr_t address) {
    LOCKED;
    size_t count = blocks_up_to(address);
    int known = count && blocks[count - 1].start == address;
    if (known) discard(count - 1);
    return known || !address ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

void free_memory_of(CUcontext context) {
    for (size_t place = block_count; place-- > 0;)
        if (blocks[place].context == context) discard(place);
}

EXPORT CUresult cuMemAlloc_v2(void **memory, size_t size) {
    NEEDS_CONTEXT(context);
    return allocate(memory, size, context, DEVICE);
}

EXPORT CUresult cuMemAllocHost_v2(void **memory, size_t size) {
    NEEDS_CONTEXT(context);
    return allocate(memory, size, context, HOST);
}

EXPORT CUresult cuMemHostAlloc(void **memory, size_t size, unsigned flags) {
    NEEDS_CONTEXT(context);
    return allocate(memory, size, context, HOST);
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
    LOCKED;
    *available = GPU_MEMORY - used[context->device];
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
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
    NEEDS_INIT;
    Block block;
    TRY(find(address, 1, &block));
    if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) *(CUcontext *)value = block.context;
    else if (attribute == MEMORY_TYPE) *(int *)value = block.side;
    else if (attribute == DEVICE_ORDINAL) *(int *)value = block.context->device;
    else return CUDA_ERROR_NOT_SUPPORTED;
    return CUDA_SUCCESS;
}

typedef struct { uintptr_t to, from; int to_side, from_side; size_t size; } Copy;

static CUresult copy(const void *arguments) {
    const Copy *job = arguments;
    Block block;
    if (!job->size) return CUDA_SUCCESS;
    if (job->to_side == DEVICE) TRY(find(job->to, job->size, &block));
    if (job->from_side == DEVICE) TRY(find(job->from, job->size, &block));
    memmove((void *)job->to, (void *)job->from, job->size);
    return CUDA_SUCCESS;
}

#define DEFINE_COPY(direction, to_side, from_side)                                           \
    EXPORT CUresult cuMemcpy##direction##_v2(uintptr_t to, uintptr_t from, size_t size) {    \
        NEEDS_CONTEXT(context);                                                              \
        return copy(&(Copy){to, from, to_side, from_side, size});                            \
    }                                                                                        \
    EXPORT CUresult cuMemcpy##direction##Async_v2(uintptr_t to, uintptr_t from, size_t size, \
                                                  CUstream stream) {                         \
        NEEDS_STREAM(stream, context);                                                       \
        Copy job = {to, from, to_side, from_side, size};                                     \
        return threadctx_sim_enqueue(stream, copy, &job, sizeof job);                        \
    }
DEFINE_COPY(HtoD, DEVICE, HOST)
DEFINE_COPY(DtoH, HOST, DEVICE)
DEFINE_COPY(DtoD, DEVICE, DEVICE)

EXPORT CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                                  CUcontext from_context, size_t size, CUstream stream) {
    NEEDS_STREAM(stream, context);
    return copy(&(Copy){to, from, DEVICE, DEVICE, size});
}

EXPORT CUresult cuMemcpyPeer(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                             CUcontext from_context, size_t size) {
    NEEDS_CONTEXT(context);
    return copy(&(Copy){to, from, DEVICE, DEVICE, size});
}

typedef struct { uintptr_t to; uint32_t value; size_t width, count; } Fill;

static CUresult fill(const void *arguments) {
    const Fill *job = arguments;
    Block block;
    if (job->count) TRY(find(job->to, job->count * job->width, &block));
    for (size_t i = 0; i < job->count; i++)
        memcpy((char *)job->to + i * job->width, &job->value, job->width);
    return CUDA_SUCCESS;
}

#define DEFINE_FILL(bits)                                                                      \
    EXPORT CUresult cuMemsetD##bits##_v2(CUdeviceptr to, uint##bits##_t value, size_t count) { \
        NEEDS_CONTEXT(context);                                                                \
        return fill(&(Fill){to, value, sizeof value, count});                                  \
    }                                                                                          \
    EXPORT CUresult cuMemsetD##bits##Async(CUdeviceptr to, uint##bits##_t value, size_t count, \
                                           CUstream stream) {                                  \
        NEEDS_STREAM(stream, context);                                                         \
        Fill job = {to, value, sizeof value, count};                                           \
        return threadctx_sim_enqueue(stream, fill, &job, sizeof job);                          \
    }
DEFINE_FILL(8)
DEFINE_FILL(16)
DEFINE_FILL(32)
