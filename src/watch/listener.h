/* Notes what CUPTI announces, and has Python told afterwards. See threadctx/_watch/DESIGN.md. */
#ifndef THREADCTX_LISTENER_H
#define THREADCTX_LISTENER_H

#include "cupti_types.h"
#include "python_stack.h"

enum { MAX_NATIVE_FRAMES = 96, NO_DEVICE = -1 };
typedef enum { CONTEXT_MADE, CUDA_STARTED, START_REFUSED } Happening;

typedef struct Event {
    struct Event *next;
    Happening what;
    int device;
    int64_t nanoseconds; /* as time.monotonic_ns() */
    int process, thread;
    char thread_name[16]; /* the kernel's */
    CopiedFrame *python_stack;
    void *native_stack[MAX_NATIVE_FRAMES];
    int native_depth;
} Event;

typedef int (*DeviceOfContext)(CUcontext context, uint32_t *device);

/* What CUPTI calls. Its user data must be cuptiGetDeviceId. */
void tc_on_cupti_event(void *device_of_context, int domain, uint32_t id, const void *data);

/* From now on, and until a fork, `deliver` is called on a new thread when there are events.
 * With NULL, nothing is noted, and nothing of Python's is touched. */
void tc_listen(void (*deliver)(void));

/* Until the thread of `deliver` has ended, or for two seconds. Call it without the GIL. */
void tc_wait_for_delivery(void);

/* Add 1 before a fork, and -1 after it in the parent. No `deliver` starts in between. */
void tc_count_fork(int change);

/* The list of new events, oldest first, for the caller to free; or NULL. */
Event *tc_take_events(void);
void tc_free_events(Event *event);

/* The CUDA_STARTED event, which is never delivered or freed, and which forks inherit; or NULL. */
const Event *tc_start_event(void);

/* The file and the function that a return address lies in. Either may be NULL. */
void tc_locate(void *address, const char **file, const char **function);

#endif
