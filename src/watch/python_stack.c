/* Only a thread itself changes its frames, and they keep their code objects alive, which are
 * immutable. So it may read them without the GIL, as faulthandler does, provided that it touches no
 * reference count. The public functions all do, hence the interpreter's own headers. */
#define Py_BUILD_CORE_MODULE
#include <Python.h>

#include "listener.h"

#if PY_VERSION_HEX < 0x030B0000
#include <frameobject.h>
typedef PyFrameObject Frame;
#define INNERMOST(thread) (thread)->frame
#define CALLER(frame) (frame)->f_back
#define HAS_BEGUN(frame) 1
#define OFFSET(frame) ((frame)->f_lasti * (PY_MINOR_VERSION == 9 ? 1 : 2))
#else
#if PY_VERSION_HEX < 0x030E0000
#include <internal/pycore_frame.h>
#else
#include <internal/pycore_interpframe.h>
#endif
typedef _PyInterpreterFrame Frame;
#define CALLER(frame) (frame)->previous
#define HAS_BEGUN(frame) !_PyFrame_IsIncomplete(frame)
#define OFFSET(frame) (_PyInterpreterFrame_LASTI(frame) * (int)sizeof(_Py_CODEUNIT))
#if PY_VERSION_HEX < 0x030D0000
#define INNERMOST(thread) (thread)->cframe->current_frame
#else
#define INNERMOST(thread) (thread)->current_frame
#endif
#endif

#if PY_VERSION_HEX < 0x030D0000
#define CODE(frame) (frame)->f_code
#else
#define CODE(frame) _PyFrame_GetCode(frame)
#endif

static int line_at(PyCodeObject *code, int offset) {
#ifdef Py_GIL_DISABLED
    /* PyCode_Addr2Line takes a lock in 3.14.2, and so crashes on a thread that has left Python. */
    const uint8_t *table = (const uint8_t *)PyBytes_AS_STRING(code->co_linetable);
    PyCodeAddressRange range = {.ar_start = -1, .ar_end = 0, .ar_line = -1};
    range.opaque.computed_line = code->co_firstlineno;
    range.opaque.lo_next = table;
    range.opaque.limit = table + PyBytes_GET_SIZE(code->co_linetable);
    return _PyCode_CheckLineNumber(offset, &range);
#else
    return PyCode_Addr2Line(code, offset);
#endif
}

void tc_write_text(FILE *out, int bytes_per_character, const void *data, size_t length) {
    fputc('"', out);
    for (size_t i = 0; i < length; i++) {
        Py_UCS4 c = PyUnicode_READ(bytes_per_character, data, i);
        if (c > 0xFFFF) fprintf(out, "\\u%04x", Py_UNICODE_HIGH_SURROGATE(c));
        fprintf(out, "\\u%04x", c > 0xFFFF ? Py_UNICODE_LOW_SURROGATE(c) : c);
    }
    fputc('"', out);
}

static void write_string(FILE *out, PyObject *text) {
    tc_write_text(out, PyUnicode_KIND(text), PyUnicode_DATA(text), PyUnicode_GET_LENGTH(text));
}

void tc_write_python_stack(FILE *out) {
    PyThreadState *thread = PyGILState_GetThisThreadState();
    int written = 0;
    for (Frame *frame = thread ? INNERMOST(thread) : NULL; frame; frame = CALLER(frame)) {
        if (!(HAS_BEGUN(frame))) continue;
        PyCodeObject *code = CODE(frame);
        fputs(written++ ? ",[" : "[", out);
        write_string(out, code->co_filename);
        fprintf(out, ",%d,", line_at(code, OFFSET(frame)));
        write_string(out, code->co_name);
        fputc(']', out);
    }
}
