/* The few calls of NVML that read a simulated GPU's free memory. They are no part of the simulator,
 * since libraries that find NVML, such as Dask, expect all of it.
 *
 * Simulated memory belongs to one process, so what the others use is told in a file:
 * THREADCTX_SIMULATED_USED_MEMORY names one that holds a number of bytes for each GPU. */
#include <stdio.h>
#include <stdlib.h>

#include "../../src/simulator/simulator.h"

enum { NVML_SUCCESS, NVML_ERROR_UNINITIALIZED, NVML_ERROR_NOT_FOUND = 6, NVML_ERROR_INSUFFICIENT_SIZE };

typedef struct { unsigned long long total, free, used; } Memory;

static _Atomic int users;
static char handles[MAX_GPUS];

EXPORT int nvmlInitWithFlags(unsigned flags) {
    users++;
    return NVML_SUCCESS;
}

EXPORT int nvmlShutdown(void) {
    if (!users) return NVML_ERROR_UNINITIALIZED;
    users--;
    return NVML_SUCCESS;
}

/* Like the real one, this ignores CUDA_VISIBLE_DEVICES. A UUID's third digit is the GPU's number. */
EXPORT int nvmlDeviceGetHandleByUUID(const char *uuid, char **handle) {
    const char *count = getenv("THREADCTX_SIMULATED_GPUS");
    int physical;
    if (!users) return NVML_ERROR_UNINITIALIZED;
    if (sscanf(uuid, "GPU-51%1d", &physical) != 1 || physical >= MAX_GPUS ||
        physical >= (count ? atoi(count) : 1))
        return NVML_ERROR_NOT_FOUND;
    *handle = &handles[physical];
    return NVML_SUCCESS;
}

static unsigned long long used_on(long physical) {
    const char *path = getenv("THREADCTX_SIMULATED_USED_MEMORY");
    FILE *file = path ? fopen(path, "re") : NULL;
    unsigned long long used = 0;
    if (!file) return 0;
    for (long gpu = 0; gpu <= physical; gpu++)
        if (fscanf(file, "%llu", &used) != 1) used = 0;
    fclose(file);
    return used < GPU_MEMORY ? used : GPU_MEMORY;
}

EXPORT int nvmlDeviceGetMemoryInfo(const char *handle, Memory *memory) {
    if (!users) return NVML_ERROR_UNINITIALIZED;
    unsigned long long used = used_on(handle - handles);
    *memory = (Memory){GPU_MEMORY, GPU_MEMORY - used, used};
    return NVML_SUCCESS;
}

typedef struct { unsigned pid; unsigned long long used; unsigned gpu_instance, instance; } Process;

/* All that is used belongs to the process that THREADCTX_SIMULATED_USER names, if any. */
EXPORT int nvmlDeviceGetComputeRunningProcesses_v3(const char *handle, unsigned *count, Process *out) {
    const char *user = getenv("THREADCTX_SIMULATED_USER");
    *count = user != NULL;
    if (user && !out) return NVML_ERROR_INSUFFICIENT_SIZE;
    if (user) *out = (Process){(unsigned)atoi(user), used_on(handle - handles), 0, 0};
    return NVML_SUCCESS;
}
