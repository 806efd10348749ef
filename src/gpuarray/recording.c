#include "recording.h"

#include <stdlib.h>
#include <string.h>

#include "shared.h"

enum { SLAB_SIZE = 64 << 10, ALIGNMENT = 256 };
enum { GA_BUFFER_INIT = 0x04, GA_MEMORY_ERROR = 1 };

/* One thread has a copy, and so its context, for the whole of a call. */
static __thread Recording *current;

int is_recording(const GaContext *context) { return current && current->context == context; }

static int fail(CUresult result) {
    if (result && !current->failure) current->failure = result;
    return result ? GA_MEMORY_ERROR : 0;
}

static CUresult append(List *list, void *item) {
    if (!(list->count & (list->count - 1))) { /* full at each power of two */
        void **larger = realloc(list->items, (list->count ? 2 * list->count : 1) * sizeof item);
        if (!larger) return CUDA_ERROR_OUT_OF_MEMORY;
        list->items = larger;
    }
    list->items[list->count++] = item;
    return CUDA_SUCCESS;
}

static CUresult pin(Recording *recording, size_t size, char **memory) {
    size = (size / ALIGNMENT + 1) * ALIGNMENT;
    if (size > recording->room_size) {
        void *slab;
        size_t slab_size = size > SLAB_SIZE ? size : SLAB_SIZE;
        CUresult result = driver->cuMemAllocHost(&slab, slab_size);
        if (result) return result;
        if ((result = append(&recording->slabs, slab))) return driver->cuMemFreeHost(slab), result;
        recording->room = slab;
        recording->room_size = slab_size;
        recording->size += slab_size;
    }
    *memory = recording->room;
    recording->room += size;
    recording->room_size -= size;
    return CUDA_SUCCESS;
}

static void retain(void *method, void *object) { ((void (*)(void *))method)(object); }

/* The graph is one chain, so a buffer that the call has finished with can serve it again. */
static Buffer *spare_buffer(size_t size) {
    for (size_t i = 0; i < current->buffers.count; i++) {
        Buffer *buffer = current->buffers.items[i];
        if (buffer->references == 1 && buffer->size >= size && buffer->size <= 2 * size + ALIGNMENT)
            return buffer;
    }
    return NULL;
}

void *record_alloc(GaContext *context, size_t size, void *data, int flags) {
    BIND(context);
    Buffer *buffer = spare_buffer(size);
    if (!buffer) {
        buffer = real_buffer.alloc(context, size, NULL, flags & ~GA_BUFFER_INIT);
        if (!buffer) return fail(CUDA_ERROR_OUT_OF_MEMORY), NULL;
        int is_as_expected = buffer->references == 1 && buffer->size >= size;
        if (fail(is_as_expected ? append(&current->buffers, buffer) : CUDA_ERROR_NOT_SUPPORTED))
            return real_buffer.release(buffer), NULL;
        current->size += buffer->size;
    }
    if (flags & GA_BUFFER_INIT && record_write(buffer, 0, data, size)) return NULL;
    retain(real_buffer.retain, buffer);
    return buffer;
}

int record_write(Buffer *to, size_t at, void *from, size_t size) {
    BIND(to->context);
    char *source = from;
    if (!size) return 0;
    if (source < current->inputs || source + size > current->inputs + current->input_size) {
        if (fail(pin(current, size, &source))) return GA_MEMORY_ERROR;
        memcpy(source, from, size);
    }
    CUdeviceptr address = (uintptr_t)to->address + at;
    return fail(driver->cuMemcpyHtoDAsync(address, source, size, to->context->stream));
}

int record_read(void *to, Buffer *from, size_t at, size_t size) {
    BIND(from->context);
    memset(to, 0, size); /* nothing has run yet */
    if (!size || from == from->context->error_buffer) return 0; /* that is read after each launch */
    Download *download;
    if (fail(pin(current, ALIGNMENT + size, (char **)&download))) return GA_MEMORY_ERROR;
    *download = (Download){to, size, (char *)download + ALIGNMENT};
    CUdeviceptr address = (uintptr_t)from->address + at;
    return fail(append(&current->downloads, download)) ||
           fail(driver->cuMemcpyDtoHAsync(download->pinned, address, size, from->context->stream));
}

/* Some kernels are made for one use, and are then held only by a cache that may unload them. */
void record_kernel(Kernel *kernel) {
    for (size_t i = 0; i < current->kernels.count; i++)
        if (current->kernels.items[i] == kernel) return;
    if (!fail(append(&current->kernels, kernel))) retain(real_buffer.kernel_retain, kernel);
}

CUresult tc_recording_prepare(Recording *recording, GaContext *context, size_t input_size) {
    BIND(context);
    recording->context = context;
    recording->input_size = input_size;
    return pin(recording, input_size, &recording->inputs);
}

Recording *tc_recording_swap(Recording *recording) {
    Recording *previous = current;
    current = recording;
    return previous;
}

void tc_recording_free(Recording *recording) {
    BIND(recording->context);
    for (size_t i = 0; i < recording->buffers.count; i++)
        real_buffer.release(recording->buffers.items[i]);
    for (size_t i = 0; i < recording->kernels.count; i++)
        real_buffer.kernel_release(recording->kernels.items[i]);
    for (size_t i = 0; i < recording->slabs.count; i++)
        driver->cuMemFreeHost(recording->slabs.items[i]);
    free(recording->buffers.items);
    free(recording->kernels.items);
    free(recording->slabs.items);
    free(recording->downloads.items);
}

int *tc_gpuarray_index_flag(GaContext *context) {
    return ((Buffer *)context->error_buffer)->address;
}

void tc_gpuarray_replace_stream(GaContext *context, CUstream stream) {
    BIND(context);
    driver->cuStreamDestroy(context->stream);
    context->stream = context->copy_stream = stream;
}
