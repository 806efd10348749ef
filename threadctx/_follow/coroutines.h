/* What running a coroutine needs from the interpreter, and Cython does not offer. */
#ifndef THREADCTX_COROUTINES_H
#define THREADCTX_COROUTINES_H

#include <Python.h>

#define tc_async_generator_finalizer() (&PyThreadState_Get()->async_gen_finalizer)

#ifdef Py_GIL_DISABLED
#define TC_COLLECTOR_HOLDS_GARBAGE 1
#else
#define TC_COLLECTOR_HOLDS_GARBAGE 0
#endif

/* In a weak reference's callback: garbage in a cycle has references, and a dropped object none. */
#define tc_is_being_freed(object) (Py_REFCNT(object) == 0)

static inline void tc_finalize_now(PyObject *generator) {
    if (tc_is_being_freed(generator))
        PyObject_CallFinalizerFromDealloc(generator);
    else
        PyObject_CallFinalizer(generator);
}

/* tc_send gives 1 if the body paused, 0 if it returned, and -1 if it raised. */
#if PY_VERSION_HEX >= 0x030A0000
#define tc_send PyIter_Send
#else
static int tc_send(PyObject *body, PyObject *value, PyObject **result) {
    *result = PyObject_CallMethod(body, "send", "(O)", value);
    return *result ? 1 : _PyGen_FetchStopIterationValue(result);
}
#endif

/* The exception that is set, with its traceback. */
static inline PyObject *tc_take_error(void) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    PyErr_NormalizeException(&kind, &error, &traceback);
    if (traceback) PyException_SetTraceback(error, traceback);
    Py_XDECREF(kind);
    Py_XDECREF(traceback);
    return error;
}

/* Sets it again, and leaves its __context__ alone. */
static inline int tc_set_error(PyObject *error) {
    Py_INCREF(Py_TYPE(error));
    Py_INCREF(error);
    PyErr_Restore((PyObject *)Py_TYPE(error), error, PyException_GetTraceback(error));
    return -1;
}

/* As tc_send, unless `thrown` is a tuple of arguments for the body's throw(). */
static inline int tc_resume(PyObject *body, PyObject *value, PyObject *thrown, PyObject **result) {
    if (thrown == Py_None) return tc_send(body, value, result);
    PyObject *throw = PyObject_GetAttrString(body, "throw");
    *result = throw ? PyObject_Call(throw, thrown, NULL) : NULL;
    Py_XDECREF(throw);
    if (*result) return 1;
    if (!PyErr_ExceptionMatches(PyExc_StopIteration)) return -1;
    PyObject *stop = tc_take_error();
    *result = PyObject_GetAttrString(stop, "value");
    Py_DECREF(stop);
    return *result ? 0 : -1;
}

#endif
