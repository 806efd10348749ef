/* Notes what CUPTI announces, and has Python told afterwards. See threadctx/_watch/DESIGN.md.
 * An event is a line of JSON, with the fields of `Sighting` in threadctx/_watch/culprits.py. */
#ifndef THREADCTX_LISTENER_H
#define THREADCTX_LISTENER_H

#include <stdio.h>

#include "cupti_types.h"

/* What CUPTI calls. Its user data must be cuptiGetDeviceId. */
void tc_on_cupti_event(void *device_of_context, int domain, uint32_t id, const void *data);

/* From now on, and until a fork, `deliver` is called on a new thread when there are events.
 * With NULL, nothing is noted, and nothing of Python's is touched. */
void tc_listen(void (*deliver)(void));

/* Until the thread of `deliver` has ended, or for two seconds. Call it without the GIL. */
void tc_wait_for_delivery(void);

/* Add 1 before a fork, and -1 after it in the parent. No `deliver` starts in between. */
void tc_count_fork(int change);

/* The new events, oldest first, for the caller to free; or NULL. */
char *tc_take_events(void);

/* The start of CUDA, which is never delivered or freed, and which forks inherit; or NULL. */
const char *tc_start_event(void);

/* The file and the function that a return address lies in, or "" for what is unknown. */
void tc_locate(void *address, const char **file, const char **function);

/* These write JSON, and never wait, whether or not the calling thread holds the GIL. */
void tc_write_text(FILE *out, int bytes_per_character, const void *data, size_t length);
void tc_write_python_stack(FILE *out);

#endif
