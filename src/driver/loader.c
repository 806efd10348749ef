#define _GNU_SOURCE
#include "loader.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define DRIVER_NAME "libcuda.so.1"
#define PF_FORKNOEXEC 0x40u
#define PROBE_TIMEOUT_MS 20000

/* There is no lock here, so a fork cannot inherit one: racing loaders store equal values. */
static Driver driver;
static _Atomic int init_begun;
static _Atomic int ancestry_known;
static _Atomic unsigned long long libraries_seen;

Driver *tc_driver(void) { return &driver; }

static void after_fork_in_child(void) {
    driver.generation++;
    driver.ready = 0;
    if (init_begun) driver.forked_late = 1;
    ancestry_known = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

static const char *bind_symbols(void *library) {
#define BIND_OPTIONAL(field, symbol, parameters) \
    driver.field = (CUresult(*) parameters)dlsym(library, symbol);
#define BIND_REQUIRED(field, symbol, parameters) \
    BIND_OPTIONAL(field, symbol, parameters)     \
    if (!driver.field) return DRIVER_NAME " is too old: it lacks " symbol;
    TC_REQUIRED_CALLS(BIND_REQUIRED)
    TC_LATER_CALLS(BIND_OPTIONAL)
#define AND_EXISTS(field, symbol, parameters) &&driver.field
    driver.has_graphs = 1 TC_GRAPH_CALLS(AND_EXISTS);
    driver.has_priorities = 1 TC_PRIORITY_CALLS(AND_EXISTS);
    driver.has_green_contexts = 1 TC_GREEN_CALLS(AND_EXISTS);
    driver.simulated = dlsym(library, "threadctx_sim_inject") != NULL;
    driver.loaded = 1;
    return NULL;
}

const char *tc_load(void) {
    if (driver.loaded) return NULL;
    void *library = dlopen(DRIVER_NAME, RTLD_NOW);
    return library ? bind_symbols(library) : dlerror();
}

static int read_load_count(struct dl_phdr_info *info, size_t size, void *count) {
    (void)size;
    *(unsigned long long *)count = info->dlpi_adds;
    return 1;
}

int tc_attach(void) {
    if (driver.loaded) return 1;
    /* A miss searches the disk, so look again only after some library has been loaded. */
    unsigned long long libraries = 0;
    dl_iterate_phdr(read_load_count, &libraries);
    if (libraries == libraries_seen) return driver.loaded;
    void *library = dlopen(DRIVER_NAME, RTLD_NOW | RTLD_NOLOAD);
    if (library) return bind_symbols(library) == NULL;
    libraries_seen = libraries;
    return 0;
}

CUresult tc_initialize(void) {
    if (driver.forked_late) return CUDA_ERROR_NOT_INITIALIZED;
    init_begun = 1; /* first, because a fork in the middle of cuInit is too late as well */
    CUresult result = driver.cuInit(0);
    if (result == CUDA_SUCCESS)
        driver.ready = 1;
    else if (!driver.ready)
        init_begun = 0;
    return result;
}

static ssize_t read_file(const char *path, char *text, size_t size) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return -1;
    ssize_t length = read(file, text, size - 1);
    close(file);
    return length;
}

/* Linux flags a process that was forked and has not called exec. Sandboxes may report no flags,
 * but a fork also keeps its parent's auxiliary vector, which holds random addresses. */
int tc_is_a_fork(void) {
    char own[1024] = "", parents[1024] = "", path[32];
    unsigned flags = 0;
    if (driver.generation || read_file("/proc/self/stat", own, sizeof own) <= 0) return 1;
    const char *after_name = strrchr(own, ')');
    if (after_name) sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags);
    if (flags) return (flags & PF_FORKNOEXEC) != 0;
    snprintf(path, sizeof path, "/proc/%d/auxv", (int)getppid());
    ssize_t length = read_file("/proc/self/auxv", own, sizeof own);
    return length <= 0 || (read_file(path, parents, sizeof parents) == length &&
                           !memcmp(own, parents, (size_t)length));
}

/* Only cuInit tells a late fork from a clean process, so a throwaway child makes the call. */
static int init_is_refused_in_child(void) {
    int ends[2];
    char refused = 0;
    if (pipe2(ends, O_CLOEXEC)) return 0;
    pid_t child = fork();
    if (child == 0) {
        refused = driver.cuInit(0) == CUDA_ERROR_NOT_INITIALIZED;
        _exit(write(ends[1], &refused, 1) != 1);
    }
    close(ends[1]);
    if (child > 0) {
        struct pollfd answer = {ends[0], POLLIN, 0};
        int events;
        do events = poll(&answer, 1, PROBE_TIMEOUT_MS);
        while (events < 0 && errno == EINTR);
        /* A refusal is immediate; no answer means that a real initialisation was under way. */
        if (events <= 0)
            kill(child, SIGKILL);
        else if (read(ends[0], &refused, 1) != 1)
            refused = 0;
        while (waitpid(child, NULL, 0) < 0 && errno == EINTR) {}
    }
    close(ends[0]);
    return refused;
}

int tc_forked_late(void) {
    CUcontext current;
    if (driver.forked_late || ancestry_known) return driver.forked_late;
    if (driver.loaded && driver.cuCtxGetCurrent(&current) == CUDA_ERROR_NOT_INITIALIZED &&
        tc_is_a_fork() && init_is_refused_in_child()) {
        /* Another thread may have initialised CUDA meanwhile, which the probe also sees. */
        driver.forked_late = driver.cuCtxGetCurrent(&current) != CUDA_SUCCESS && !init_begun;
    }
    ancestry_known = 1;
    return driver.forked_late;
}

int tc_is_mapped(uintptr_t address) {
    unsigned char resident;
    uintptr_t page = address & ~((uintptr_t)getpagesize() - 1);
    return mincore((void *)page, 1, &resident) == 0 || errno != ENOMEM;
}
