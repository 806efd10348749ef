/* Tells switching.pyx whenever a contextvars.Context is entered or left. */
#ifndef THREADCTX_SWITCHING_H
#define THREADCTX_SWITCHING_H

#include <Python.h>

static void (*tc_on_switch)(int may_have_entered);

static void tc_switched(int may_have_entered) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    tc_on_switch(may_have_entered);
    PyErr_Restore(kind, error, traceback);
}

#if PY_VERSION_HEX >= 0x030E0000

static int tc_watcher(PyContextEvent event, PyObject *context) {
    tc_switched(1);
    return 0;
}

static PyObject *tc_attach_to_switches(void (*on_switch)(int)) {
    tc_on_switch = on_switch;
    return PyContext_AddWatcher(tc_watcher) < 0 ? NULL : Py_NewRef(Py_None);
}

#else

/* In C, as the method that it replaces is, so that no traceback gains a line. */
static PyObject *tc_run(PyObject *context, PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords) {
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "run() missing 1 required positional argument");
    if (PyContext_Enter(context)) return NULL;
    tc_switched(1);
    PyObject *result = PyObject_Vectorcall(arguments[0], arguments + 1, count - 1, keywords);
    if (PyContext_Exit(context)) Py_CLEAR(result);
    tc_switched(0);
    return result;
}

/* Returns the replacement for Context.run. */
static PyObject *tc_attach_to_switches(void (*on_switch)(int)) {
    static PyMethodDef run = {"run", (PyCFunction)(void *)tc_run, METH_FASTCALL | METH_KEYWORDS};
    tc_on_switch = on_switch;
    return PyDescr_NewMethod(&PyContext_Type, &run);
}

#endif
#endif
