#include <Python.h>

#include "listener.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MAX_WAIT_SECONDS = 2, MAX_NATIVE_FRAMES = 96, NO_DEVICE = -1 };

typedef int (*DeviceOfContext)(CUcontext context, uint32_t *device);
typedef struct { FILE *file; char *text; size_t size; } Log;

/* Whoever holds this waits for neither the GIL nor the driver. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t courier_ended = PTHREAD_COND_INITIALIZER;
static void (*deliver)(void);
static Log news, start;
static const char *_Atomic start_event;
static int courier_is_out, has_news, forks_under_way;
static pthread_t courier; /* the latest, until somebody takes on joining it; or 0 */
static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER; /* the callback never takes this */

/* The mutex is not taken before the fork: the driver's own handler may wait for a callback. */
static void after_fork_in_child(void) {
    mutex = joining = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    courier_ended = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    deliver = NULL;
    news.file = start.file = NULL;
    courier = courier_is_out = has_news = forks_under_way = 0;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

static void *run_courier(void *previous) {
    if (previous) pthread_join((pthread_t)previous, NULL);
    pthread_mutex_lock(&mutex);
    while (has_news && deliver) {
        void (*call)(void) = deliver;
        has_news = 0;
        pthread_mutex_unlock(&mutex);
        call();
        pthread_mutex_lock(&mutex);
    }
    courier_is_out = 0;
    pthread_cond_broadcast(&courier_ended);
    pthread_mutex_unlock(&mutex);
    return NULL;
}

void tc_wait_for_delivery(void) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += MAX_WAIT_SECONDS;
    pthread_mutex_lock(&mutex);
    while (courier_is_out && !pthread_cond_timedwait(&courier_ended, &mutex, &deadline)) {}
    pthread_mutex_unlock(&mutex);

    /* An ending thread takes locks of its own, such as its allocator's, so wait until it is gone. */
    pthread_mutex_lock(&joining);
    pthread_mutex_lock(&mutex);
    pthread_t ending = courier_is_out ? 0 : courier;
    if (ending) courier = 0;
    pthread_mutex_unlock(&mutex);
    if (ending) pthread_join(ending, NULL);
    pthread_mutex_unlock(&joining);
}

/* Python runs this between two bytecodes, and so outside the driver. */
static int pause_main_thread(void *unused) {
    (void)unused;
    Py_BEGIN_ALLOW_THREADS
    tc_wait_for_delivery();
    Py_END_ALLOW_THREADS
    return 0;
}

/* If no thread can be started, the events wait for the next one, or for the watch to end. */
static void send_courier(void) {
    pthread_t next;
    if (!has_news || courier_is_out || forks_under_way) return;
    if (pthread_create(&next, NULL, run_courier, (void *)courier)) return;
    courier = next;
    courier_is_out = 1;
    Py_AddPendingCall(pause_main_thread, NULL);
}

static char *close_log(Log *log) {
    char *text = log->file && !fclose(log->file) ? log->text : NULL;
    log->file = NULL;
    return text;
}

static void write_event(FILE *out, int device, void **native_stack, int depth) {
    struct timespec now;
    char name[16] = "";
    clock_gettime(CLOCK_MONOTONIC, &now);
    prctl(PR_GET_NAME, name);
    fprintf(out, "[%d,%lld,%d,%ld,", device, now.tv_sec * 1000000000LL + now.tv_nsec, getpid(),
            syscall(SYS_gettid));
    tc_write_text(out, 1, name, strlen(name));
    fputs(",[", out);
    tc_write_python_stack(out);
    fputs("],[", out);
    for (int i = 0; i < depth; i++) fprintf(out, "%s%zu", i ? "," : "", (size_t)native_stack[i]);
    fputs("]]\n", out);
}

static void note(Log *log, int device) {
    void *native_stack[MAX_NATIVE_FRAMES];
    int depth = backtrace(native_stack, MAX_NATIVE_FRAMES);
    /* Held while the frames are read, since an exiting Python frees those of daemon threads. */
    pthread_mutex_lock(&mutex);
    if (deliver && (log->file || (log->file = open_memstream(&log->text, &log->size)))) {
        write_event(log->file, device, native_stack, depth);
        if (log == &start)
            start_event = close_log(log);
        else
            has_news = 1;
        send_courier();
    }
    pthread_mutex_unlock(&mutex);
}

void tc_on_cupti_event(void *device_of_context, int domain, uint32_t id, const void *data) {
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API && id == CUPTI_DRIVER_TRACE_CBID_cuInit) {
        const CUpti_CallbackData *call = data;
        if (call->callbackSite == CUPTI_API_EXIT &&
            *call->functionReturnValue == CUDA_ERROR_NOT_INITIALIZED)
            note(&news, NO_DEVICE);
    } else if (domain == CUPTI_CB_DOMAIN_RESOURCE && id == CUPTI_CBID_RESOURCE_CU_INIT_FINISHED) {
        if (!start_event) note(&start, NO_DEVICE);
    } else if (domain == CUPTI_CB_DOMAIN_RESOURCE && id == CUPTI_CBID_RESOURCE_CONTEXT_CREATED) {
        uint32_t device;
        CUcontext context = ((const CUpti_ResourceData *)data)->context;
        if (((DeviceOfContext)device_of_context)(context, &device) == CUPTI_SUCCESS)
            note(&news, (int)device);
    }
}

void tc_listen(void (*function)(void)) {
    void *frame;
    if (function) backtrace(&frame, 1); /* its first call loads a library, which a callback must not */
    pthread_mutex_lock(&mutex);
    deliver = function;
    pthread_mutex_unlock(&mutex);
}

void tc_count_fork(int change) {
    pthread_mutex_lock(&mutex);
    forks_under_way += change;
    send_courier();
    pthread_mutex_unlock(&mutex);
}

char *tc_take_events(void) {
    pthread_mutex_lock(&mutex);
    char *events = close_log(&news);
    pthread_mutex_unlock(&mutex);
    return events;
}

const char *tc_start_event(void) { return start_event; }

void tc_locate(void *address, const char **file, const char **function) {
    Dl_info place = {0};
    dladdr((char *)address - 1, &place); /* a call may be its function's last instruction */
    *file = place.dli_fname ? place.dli_fname : "";
    *function = place.dli_sname ? place.dli_sname : "";
}
