/* Stands in for libnvrtc. Every program compiles, and both its PTX and its log are empty. */
#include "simulator.h"

enum { NVRTC_SUCCESS };

EXPORT const char *nvrtcGetErrorString(int code) { return "NVRTC_SUCCESS"; }

EXPORT int nvrtcCreateProgram(const char **program, const char *source, const char *name, int count,
                              void *headers, void *header_names) {
    *program = "";
    return NVRTC_SUCCESS;
}

EXPORT int nvrtcDestroyProgram(char **program) { return NVRTC_SUCCESS; }
EXPORT int nvrtcCompileProgram(char *program, int count, void *options) { return NVRTC_SUCCESS; }

EXPORT int nvrtcGetPTXSize(char *program, size_t *size) {
    *size = 1;
    return NVRTC_SUCCESS;
}

EXPORT int nvrtcGetPTX(char *program, char *ptx) {
    *ptx = '\0';
    return NVRTC_SUCCESS;
}

EXPORT int nvrtcGetProgramLogSize(char *program, size_t *size) { return nvrtcGetPTXSize("", size); }
EXPORT int nvrtcGetProgramLog(char *program, char *log) { return nvrtcGetPTX("", log); }
