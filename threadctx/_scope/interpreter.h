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

/* Before Python 3.12 the collector can run inside ContextVar.set, which only borrows the Context's
 * mapping. A finaliser's scope would free that, so a scope puts back the very object that it found.
 * Later Pythons need none of this, and get None. */
static inline PyObject *tc_variables(void) {
    ContextLayout *context = PY_VERSION_HEX < 0x030C0000 ? tc_task_context() : NULL;
    PyObject *variables = context ? context->variables : Py_None;
    Py_INCREF(variables);
    return variables;
}

static inline void tc_restore_variables(PyObject *variables) {
    Py_INCREF(variables);
    Py_SETREF(((ContextLayout *)tc_task_context())->variables, variables);
}

#define tc_async_generator_finalizer() (&PyThreadState_Get()->async_gen_finalizer)

/* Each running generator or coroutine adds to the thread's stack of handled exceptions. */
#define tc_in_generator() (PyThreadState_Get()->exc_info->previous_item != NULL)

#endif
