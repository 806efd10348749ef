#include <Python.h>

#include "listener.h"

#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MAX_WAIT_SECONDS 2

/* Whoever holds this waits for neither the GIL nor the driver. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t courier_ended = PTHREAD_COND_INITIALIZER;
static void (*deliver)(void);
static Event *oldest, **end = &oldest;
static const Event *_Atomic start_event;
static int courier_is_out, has_news, forks_under_way;
static pthread_t courier; /* the latest, until somebody takes on joining it; or 0 */
static pthread_mutex_t joining = PTHREAD_MUTEX_INITIALIZER; /* the callback never takes this */

/* The mutex is not taken before the fork: the driver's own handler may wait for a callback. */
static void after_fork_in_child(void) {
    mutex = joining = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    courier_ended = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    deliver = NULL;
    oldest = NULL;
    end = &oldest;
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

static void note(Happening what, int device) {
    struct timespec now;
    Event *event = calloc(1, sizeof *event);
    if (!event) return;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->what = what;
    event->device = device;
    event->nanoseconds = (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
    event->process = getpid();
    event->thread = (int)syscall(SYS_gettid);
    prctl(PR_GET_NAME, event->thread_name);
    event->native_depth = backtrace(event->native_stack, MAX_NATIVE_FRAMES);

    /* Held while the frames are read, since an exiting Python frees those of daemon threads. */
    pthread_mutex_lock(&mutex);
    if (!deliver || (what == CUDA_STARTED && start_event)) {
        free(event);
    } else {
        event->python_stack = tc_copy_python_stack();
        if (what == CUDA_STARTED) {
            start_event = event;
        } else {
            *end = event;
            end = &event->next;
            has_news = 1;
            send_courier();
        }
    }
    pthread_mutex_unlock(&mutex);
}

void tc_on_cupti_event(void *device_of_context, int domain, uint32_t id, const void *data) {
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API && id == CUPTI_DRIVER_TRACE_CBID_cuInit) {
        const CUpti_CallbackData *call = data;
        if (call->callbackSite == CUPTI_API_EXIT &&
            *call->functionReturnValue == CUDA_ERROR_NOT_INITIALIZED)
            note(START_REFUSED, NO_DEVICE);
    } else if (domain == CUPTI_CB_DOMAIN_RESOURCE && id == CUPTI_CBID_RESOURCE_CU_INIT_FINISHED) {
        note(CUDA_STARTED, NO_DEVICE);
    } else if (domain == CUPTI_CB_DOMAIN_RESOURCE && id == CUPTI_CBID_RESOURCE_CONTEXT_CREATED) {
        uint32_t device;
        CUcontext context = ((const CUpti_ResourceData *)data)->context;
        if (((DeviceOfContext)device_of_context)(context, &device) == CUPTI_SUCCESS)
            note(CONTEXT_MADE, (int)device);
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

Event *tc_take_events(void) {
    pthread_mutex_lock(&mutex);
    Event *events = oldest;
    oldest = NULL;
    end = &oldest;
    pthread_mutex_unlock(&mutex);
    return events;
}

void tc_free_events(Event *event) {
    while (event) {
        Event *next = event->next;
        tc_free_python_stack(event->python_stack);
        free(event);
        event = next;
    }
}

const Event *tc_start_event(void) { return start_event; }

void tc_locate(void *address, const char **file, const char **function) {
    Dl_info place = {0};
    dladdr((char *)address - 1, &place); /* a call may be its function's last instruction */
    *file = place.dli_fname;
    *function = place.dli_sname;
}
