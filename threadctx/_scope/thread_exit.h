/* Keeps PyCUDA from aborting the process when Python kills a bound daemon thread.
 *
 * A daemon thread that wakes during finalisation is ended with pthread_exit. No Python code can
 * pop PyCUDA's stack by then, and that stack's destructor calls abort(). Such a thread is put
 * to sleep instead, which is what Python 3.14 does to every daemon thread.
 */
#ifndef THREADCTX_THREAD_EXIT_H
#define THREADCTX_THREAD_EXIT_H

#include <dlfcn.h>
#include <unistd.h>

static _Atomic int tc_interpreter_exiting;
static __thread char tc_exit_hook_added, tc_exit_guarded;

static void tc_sleep_if_killed(void *unused) {
    (void)unused;
    while (tc_interpreter_exiting && tc_exit_guarded) pause();
}

static inline void tc_guard_thread_exit(void) {
    tc_exit_guarded = 1;
    if (tc_exit_hook_added) return;
    tc_exit_hook_added = 1;
    /* These hooks run before the pthread key destructors, of which PyCUDA's is one. */
    int (*add_hook)(void (*)(void *), void *, void *) =
        (int (*)(void (*)(void *), void *, void *))dlsym(RTLD_DEFAULT, "__cxa_thread_atexit_impl");
    if (add_hook) add_hook(tc_sleep_if_killed, NULL, (void *)&tc_interpreter_exiting);
}

#endif
