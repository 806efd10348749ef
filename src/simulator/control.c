/* The lock, injected errors, error texts and symbol look-up. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "simulator.h"

#define MAX_FAULTS 16

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
int lock(void) { return pthread_mutex_lock(&mutex); }
void unlock(int *held) { pthread_mutex_unlock(&mutex); }

static void before_fork(void) { lock(); }
static void after_fork(void) { unlock(NULL); }

__attribute__((constructor)) static void keep_lock_across_fork(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}

static struct Fault { char call[64]; CUresult code; int skip, times; } faults[MAX_FAULTS];
static _Atomic int fault_count;

/* cuMemAlloc also means cuMemAlloc_v2. */
static int names_call(const char *wanted, const char *call) {
    size_t length = strlen(wanted);
    return !strncmp(wanted, call, length) && (!call[length] || !strncmp(call + length, "_v", 2));
}

CUresult injected(const char *call) {
    if (!fault_count) return CUDA_SUCCESS;
    LOCKED;
    for (struct Fault *fault = faults; fault < faults + MAX_FAULTS; fault++) {
        if (!fault->times || !names_call(fault->call, call)) continue;
        if (!fault->skip) {
            fault->times--;
            return fault->code;
        }
        fault->skip--;
    }
    return CUDA_SUCCESS;
}

/* Fails `call` `times` times, after `skip` successes. Returns a ticket, or -1 if there is no room. */
EXPORT int threadctx_sim_inject(const char *call, CUresult code, int skip, int times) {
    LOCKED;
    for (int ticket = 0; ticket < MAX_FAULTS; ticket++) {
        if (faults[ticket].call[0]) continue;
        faults[ticket] = (struct Fault){"", code, skip, times};
        snprintf(faults[ticket].call, sizeof faults[ticket].call, "%s", call);
        fault_count++;
        return ticket;
    }
    return -1;
}

/* Returns how many of the failures were still to come. */
EXPORT int threadctx_sim_withdraw(int ticket) {
    LOCKED;
    int left = faults[ticket].times;
    faults[ticket] = (struct Fault){0};
    fault_count--;
    return left;
}

#define ERROR(name, text) {name, #name, text}
static const struct { CUresult code; const char *name, *text; } errors[] = {
    ERROR(CUDA_SUCCESS, "no error"),
    ERROR(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    ERROR(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    ERROR(CUDA_ERROR_DEINITIALIZED, "driver shutting down"),
    ERROR(CUDA_ERROR_STUB_LIBRARY, "CUDA driver is a stub library"),
    ERROR(CUDA_ERROR_DEVICE_UNAVAILABLE, "CUDA-capable device(s) is/are busy or unavailable"),
    ERROR(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal"),
    ERROR(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    ERROR(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    ERROR(CUDA_ERROR_NOT_FOUND, "named symbol not found"),
    ERROR(CUDA_ERROR_NOT_READY, "device not ready"),
    ERROR(CUDA_ERROR_PRIMARY_CONTEXT_ACTIVE, "cannot set while device is active in this process"),
    ERROR(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR(CUDA_ERROR_NOT_SUPPORTED,
          "operation not supported by the threadctx simulator, which moves memory but runs no "
          "kernels: use a real GPU"),
    ERROR(CUDA_ERROR_UNKNOWN, "unknown error"),
};

static CUresult describe(CUresult code, int wants_name, const char **out) {
    for (size_t i = 0; i < sizeof errors / sizeof *errors; i++) {
        if (errors[i].code != code) continue;
        *out = wants_name ? errors[i].name : errors[i].text;
        return CUDA_SUCCESS;
    }
    *out = NULL;
    return CUDA_ERROR_INVALID_VALUE;
}

EXPORT CUresult cuGetErrorName(CUresult code, const char **out) { return describe(code, 1, out); }
EXPORT CUresult cuGetErrorString(CUresult code, const char **out) { return describe(code, 0, out); }

#if DRIVER_VERSION >= 12000
static CUresult refuse(void) { return CUDA_ERROR_NOT_SUPPORTED; }

/* How cuda-bindings finds the newest variant of each call. cuda.core insists that all exist. */
EXPORT CUresult cuGetProcAddress_v2(const char *name, void **address, int version, uint64_t flags,
                                    int *status) {
    char newest[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(newest, sizeof newest, "%s_v2", name);
    *address = dlsym(self, newest);
    if (!*address) *address = dlsym(self, name);
    if (!*address) *address = (void *)refuse;
    if (status) *status = 0;
    dlclose(self);
    return CUDA_SUCCESS;
}
#endif
