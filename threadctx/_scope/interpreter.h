/* What the running thread is in the middle of, which Python has no functions for. */
#ifndef THREADCTX_INTERPRETER_H
#define THREADCTX_INTERPRETER_H

#include <Python.h>

/* The start of a contextvars.Context, which is the same from Python 3.7 to 3.14. */
typedef struct {
    PyObject_HEAD
    PyObject *previous, *variables, *weak_references;
    int entered;
} ContextLayout;

#define tc_task_context() ((void *)PyThreadState_Get()->context)

/* A thread's own Context is current without having been entered. A task's has been. */
static inline int tc_is_entered(void *context) {
    return context && ((ContextLayout *)context)->entered;
}

/* Each running generator or coroutine adds to the thread's stack of handled exceptions. */
#define tc_in_generator() (PyThreadState_Get()->exc_info->previous_item != NULL)

#endif
