#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "gpuarray_tables.h"

/* The library pushes only when `depth` leaves 0, and pops when it returns. Held this high it
 * does neither. Threads race on it and kernels leak it, so each call re-centres it if need be. */
#define HELD_DEPTH (1u << 30)

enum { GA_BUFFER_INIT = 0x04, GA_MEMORY_ERROR = 1 };

static const Driver *driver;
static BufferOps real_buffer, our_buffer, *shared_table = &our_buffer;
static BlasOps real_blas, our_blas;
static CommOps real_comm, our_comm;
static void *(*make_buffer)(GaContext *, CUdeviceptr, size_t);
__thread Recorder *tc_recorder;

static int is_held(const GaContext *context) { return context->depth - HELD_DEPTH / 2 <= HELD_DEPTH; }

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

#define GUARD(context) const int pushed __attribute__((cleanup(leave), unused)) = enter(context)

BUFFER_OPS(DEFINE_BUFFER, SKIP)
BLAS_OPS(DEFINE_BLAS, SKIP)
COMM_OPS(DEFINE_COMM, SKIP)

static int is_recording(const GaContext *context) {
    return tc_recorder && tc_recorder->context == context;
}

static void *ask(Question question, void *subject, size_t size) {
    return tc_recorder->ask(tc_recorder->owner, question, subject, size);
}

static int wait_then_read(void *to, Buffer *from, size_t offset, size_t size) {
    if (is_recording(from->context)) {
        memset(to, 0, size); /* nothing has run yet */
        if (!size || from == from->context->error_buffer) return 0; /* each launch reads that */
        if (!(to = ask(DOWNLOAD_TO, to, size))) return GA_MEMORY_ERROR;
    } else if (from->context->flags & WAIT_BEFORE_READS) {
        /* A copy to pageable memory that waits in the driver stalls every other stream's thread. */
        driver->cuStreamSynchronize(from->context->stream);
    }
    return buffer_read(to, from, offset, size);
}

static int write_or_record(Buffer *to, size_t at, void *from, size_t size) {
    if (size && is_recording(to->context) && !(from = ask(UPLOAD_FROM, from, size)))
        return GA_MEMORY_ERROR;
    return buffer_write(to, at, from, size);
}

static void *alloc_or_record(GaContext *context, size_t size, void *data, int flags) {
    if (!is_recording(context)) return buffer_alloc(context, size, data, flags);
    Buffer *buffer = ask(SPARE_BUFFER, NULL, size);
    if (!buffer)
        buffer = ask(KEEP_BUFFER, buffer_alloc(context, size, NULL, flags & ~GA_BUFFER_INIT), size);
    if (!buffer || (flags & GA_BUFFER_INIT && write_or_record(buffer, 0, data, size))) return NULL;
    real_buffer.retain(buffer);
    return buffer;
}

/* Some kernels are made for one use, and are then held only by a cache that may unload them. */
static int call_and_record(Kernel *kernel, unsigned rank, void *grid, void *block, size_t shared,
                           void *arguments) {
    if (is_recording(kernel->context) && ask(KEEP_KERNEL, kernel, 0))
        real_buffer.kernel_retain(kernel);
    return buffer_kernel_call(kernel, rank, grid, block, shared, arguments);
}

/* A transfer waits on the source's write event, which a single-stream context never records. */
static int wait_then_transfer(Buffer *to, size_t at, Buffer *from, size_t start, size_t size) {
    if (from->context->stream == from->context->copy_stream)
        driver->cuStreamSynchronize(from->context->stream);
    return buffer_transfer(to, at, from, start, size);
}

/* All shared contexts get the same tables: transfers go through the host when they differ. */
static void build_tables(const GaContext *context) {
    if (!our_buffer.alloc) {
        our_buffer = real_buffer = *(const BufferOps *)context->buffer_ops;
        BUFFER_OPS(INSTALL_BUFFER, SKIP)
        our_buffer.alloc = alloc_or_record;
        our_buffer.read = wait_then_read;
        our_buffer.write = write_or_record;
        our_buffer.kernel_call = call_and_record;
        our_buffer.transfer = wait_then_transfer;
        /* With our wrappers in the library's own table, a context that we have never seen is
         * shared by its next operation. */
        char *table = (char *)context->buffer_ops, *page = table - (uintptr_t)table % getpagesize();
        if (!mprotect(page, table - page + sizeof our_buffer, PROT_READ | PROT_WRITE))
            *(shared_table = (BufferOps *)table) = our_buffer;
    }
    if (context->blas_ops && !our_blas.setup) {
        our_blas = real_blas = *(const BlasOps *)context->blas_ops;
        BLAS_OPS(INSTALL_BLAS, SKIP)
    }
    if (context->comm_ops && !our_comm.create) {
        our_comm = real_comm = *(const CommOps *)context->comm_ops;
        COMM_OPS(INSTALL_COMM, SKIP)
    }
}

void tc_gpuarray_share(const Driver *loaded, GaContext *context) {
    driver = loaded;
    build_tables(context);
    /* Tables first: a call that overlaps this then strands a stack entry rather than failing. */
    __atomic_store_n(&context->buffer_ops, shared_table, __ATOMIC_SEQ_CST);
    if (context->blas_ops) context->blas_ops = &our_blas;
    if (context->comm_ops) context->comm_ops = &our_comm;
    __atomic_store_n(&context->depth, HELD_DEPTH, __ATOMIC_SEQ_CST);
}

/* Lets the library raise the counter of a decoy, in which no field is 0, so nothing is pushed. */
static int depth_is_where_expected(const GaContext *context, void (*library_enter)(void *)) {
    GaContext decoy[2];
    memset(decoy, 1, sizeof decoy);
    memcpy(decoy, context, offsetof(GaContext, cuda));
    unsigned before = decoy->depth;
    library_enter(decoy);
    return decoy->depth == before + 1;
}

const char *tc_gpuarray_check(const GaContext *context, const char *binary_id) {
    Dl_info table;
    if (context->buffer_ops == shared_table) return NULL;
    void *library = dladdr(context->buffer_ops, &table)
                        ? dlopen(table.dli_fname, RTLD_NOW | RTLD_NOLOAD)
                        : NULL;
    void *(*extension)(const char *) = library ? dlsym(library, "gpuarray_get_extension") : NULL;
    if (!extension) return "its table of operations is not libgpuarray's";
    CUstream (*get_stream)(const void *) = extension("cuda_get_stream");
    void (*library_enter)(void *) = extension("cuda_enter");
    make_buffer = extension("cuda_make_buf");
    if (!get_stream || !library_enter || !make_buffer) return "it lacks the CUDA extensions";
    if (strncmp(context->binary_id, binary_id, sizeof context->binary_id))
        return "its binary id is somewhere else";
    if (get_stream(context) != context->stream) return "its stream is somewhere else";
    if (!depth_is_where_expected(context, library_enter)) return "its counter is somewhere else";
    return NULL;
}

int tc_gpuarray_has_leaked(const GaContext *context) {
    return context->depth != 0 && !is_held(context);
}

void *tc_gpuarray_wrap_memory(GaContext *context, CUdeviceptr address, size_t size) {
    GUARD(context);
    return make_buffer(context, address, size);
}

void tc_gpuarray_release(void *buffer) { buffer_release(buffer); }
void tc_gpuarray_release_kernel(void *kernel) { buffer_kernel_release(kernel); }

CUresult tc_gpuarray_alloc_pinned(GaContext *context, void **memory, size_t size) {
    GUARD(context);
    return driver->cuMemAllocHost(memory, size);
}

void tc_gpuarray_free_pinned(GaContext *context, void *memory) {
    GUARD(context);
    driver->cuMemFreeHost(memory);
}

void tc_gpuarray_replace_stream(GaContext *context, CUstream stream) {
    GUARD(context);
    driver->cuStreamDestroy(context->stream);
    context->stream = context->copy_stream = stream;
}

typedef struct Cache {
    int (*add)(struct Cache *, void *key, void *value);
    void *remove;
    void *(*find)(struct Cache *, void *key);
    void (*destroy)(struct Cache *);
    void *keys_are_equal, *hash;
    void (*free_key)(void *), (*free_value)(void *);
} Cache;

static int add_nothing(Cache *cache, void *key, void *value) {
    cache->free_key(key);
    cache->free_value(value);
    return -1;
}

static void *find_nothing(Cache *cache, void *key) { return NULL; }
static void destroy_nothing(Cache *cache) {}

void tc_gpuarray_stop_caching_kernels(GaContext *context) {
    GUARD(context);
    Cache *cache = context->kernel_cache;
    cache->destroy(cache);
    cache->add = add_nothing;
    cache->find = find_nothing;
    cache->destroy = destroy_nothing;
}
