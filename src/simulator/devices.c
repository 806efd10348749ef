/* Initialisation, what a fork does to it, and the visible devices. */
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "simulator.h"

static _Atomic enum { CLEAN, READY, FAILED } state;
static CUresult failure_code;
static int visible[MAX_GPUS], visible_count; /* physical numbers, in CUDA's order */

int is_initialized(void) { return state == READY; }
int device_count(void) { return visible_count; }

/* A file with a GPU's number, in the folder that this variable names, breaks it for everyone. */
int is_unavailable(CUdevice device) {
    const char *folder = getenv("THREADCTX_SIMULATED_FAULTS");
    char path[PATH_MAX];
    if (!folder) return 0;
    snprintf(path, sizeof path, "%s/%d", folder, visible[device]);
    return access(path, F_OK) == 0;
}

static void after_fork_in_child(void) {
    if (state != READY) return;
    state = FAILED;
    failure_code = CUDA_ERROR_NOT_INITIALIZED;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

/* All UUIDs start with 51, so that a prefix can be ambiguous. */
static void uuid_bytes(int physical, unsigned char *bytes) {
    bytes[0] = 0x51;
    for (int i = 1; i < 16; i++) bytes[i] = (unsigned char)(0x10 * physical + 0x11 * (i - 1));
}

static int uuid_starts_with(int physical, const char *prefix, size_t length) {
    unsigned char bytes[16];
    char text[40], *end = text;
    uuid_bytes(physical, bytes);
    for (int i = 0; i < 16; i++)
        end += sprintf(end, i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", bytes[i]);
    return length > 0 && !strncasecmp(text, prefix, length);
}

/* One entry of CUDA_VISIBLE_DEVICES; -1 if it names no single GPU. */
static int physical_number(const char *entry, int by_uuid, int installed) {
    char *end;
    if (!by_uuid) {
        long number = strtol(entry, &end, 10);
        return end != entry && number >= 0 && number < installed ? (int)number : -1;
    }
    if (strncmp(entry, "GPU-", 4)) return -1;
    int match = -1;
    for (int physical = 0; physical < installed; physical++) {
        if (!uuid_starts_with(physical, entry + 4, strcspn(entry + 4, ","))) continue;
        if (match >= 0) return -1;
        match = physical;
    }
    return match;
}

static CUresult choose_devices(void) {
    const char *count = getenv("THREADCTX_SIMULATED_GPUS");
    const char *entry = getenv("CUDA_VISIBLE_DEVICES");
    const char *order = getenv("CUDA_DEVICE_ORDER");
    if (order && strcmp(order, "PCI_BUS_ID") && strcmp(order, "FASTEST_FIRST"))
        return CUDA_ERROR_INVALID_DEVICE;
    int installed = count ? atoi(count) : 1;
    if (installed > MAX_GPUS) installed = MAX_GPUS;
    if (!entry)
        for (; visible_count < installed; visible_count++) visible[visible_count] = visible_count;
    int by_uuid = entry && !strncmp(entry, "GPU-", 4);
    while (entry) {
        int physical = physical_number(entry, by_uuid, installed);
        if (physical < 0) break; /* the rest is ignored */
        for (int i = 0; i < visible_count; i++)
            if (visible[i] == physical) return CUDA_ERROR_INVALID_DEVICE;
        visible[visible_count++] = physical;
        entry = strchr(entry, ',');
        if (entry) entry++;
    }
    return visible_count ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

static void initialize(void) {
    LOCKED;
    if (state != CLEAN) return;
    failure_code = choose_devices();
    state = failure_code ? FAILED : READY;
    if (!failure_code) announce_resource(CUPTI_CBID_RESOURCE_CU_INIT_FINISHED, NULL);
}

EXPORT CUresult cuInit(unsigned flags) {
    INJECTABLE;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    initialize();
    announce_init_result(failure_code);
    return failure_code;
}

EXPORT CUresult cuDriverGetVersion(int *version) {
    INJECTABLE;
    *version = DRIVER_VERSION;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetCount(int *count) {
    NEEDS_INIT;
    *count = visible_count;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    NEEDS_DEVICE(ordinal);
    *device = ordinal;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
    NEEDS_DEVICE(device);
    snprintf(name, (size_t)length, "threadctx simulated GPU");
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetUuid(unsigned char *uuid, CUdevice device) {
    NEEDS_DEVICE(device);
    uuid_bytes(visible[device], uuid);
    return CUDA_SUCCESS;
}
EXPORT CUresult cuDeviceGetUuid_v2(unsigned char *, CUdevice) __attribute__((alias("cuDeviceGetUuid")));

static int bus_number(CUdevice device) { return 0x1a + 0x10 * visible[device]; }

EXPORT CUresult cuDeviceGetPCIBusId(char *text, int length, CUdevice device) {
    NEEDS_DEVICE(device);
    snprintf(text, (size_t)length, "0000:%02X:00.0", bus_number(device));
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device) {
    NEEDS_DEVICE(device);
    *bytes = GPU_MEMORY;
    return CUDA_SUCCESS;
}

/* Indexed by CUdevice_attribute. Whatever is not listed is 0: the feature is absent. */
enum { PCI_BUS_ID = 33, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76, ATTRIBUTES };
static const int attributes[ATTRIBUTES] = {
    [1] = 1024,                                    /* threads in a block */
    [2] = 1024,       [3] = 1024,  [4] = 64,       /* block shape */
    [5] = 2147483647, [6] = 65535, [7] = 65535,    /* grid shape */
    [8] = 49152,                                   /* shared memory in a block */
    [10] = 32,                                     /* warp size */
    [16] = 16,                                     /* multiprocessors */
    [41] = 1,                                      /* unified addressing */
    [CAPABILITY_MAJOR] = 8,
};

EXPORT CUresult cuDeviceGetAttribute(int *value, unsigned attribute, CUdevice device) {
    NEEDS_DEVICE(device);
    const char *major = getenv("THREADCTX_SIMULATED_CAPABILITY");
    *value = attribute == PCI_BUS_ID ? bus_number(device)
             : attribute == CAPABILITY_MAJOR && major ? atoi(major)
             : attribute < ATTRIBUTES ? attributes[attribute]
                                      : 0;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceComputeCapability(int *major, int *minor, CUdevice device) {
    NEEDS_DEVICE(device);
    *major = attributes[CAPABILITY_MAJOR];
    *minor = attributes[CAPABILITY_MINOR];
    return CUDA_SUCCESS;
}
