/* Stands in for libnvrtc. A program's "PTX" is its source, which the driver only searches. */
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

enum { NVRTC_SUCCESS = 0, NVRTC_ERROR_OUT_OF_MEMORY = 1 };

EXPORT const char *nvrtcGetErrorString(int code) {
    return code ? "NVRTC_ERROR_OUT_OF_MEMORY" : "NVRTC_SUCCESS";
}

EXPORT int nvrtcCreateProgram(char **program, const char *source, const char *name, int count,
                              void *headers, void *header_names) {
    return (*program = strdup(source)) ? NVRTC_SUCCESS : NVRTC_ERROR_OUT_OF_MEMORY;
}

EXPORT int nvrtcDestroyProgram(char **program) {
    free(*program);
    *program = NULL;
    return NVRTC_SUCCESS;
}

EXPORT int nvrtcCompileProgram(char *program, int count, void *options) { return NVRTC_SUCCESS; }

EXPORT int nvrtcGetPTXSize(char *program, size_t *size) {
    *size = strlen(program) + 1;
    return NVRTC_SUCCESS;
}

EXPORT int nvrtcGetPTX(char *program, char *ptx) {
    strcpy(ptx, program);
    return NVRTC_SUCCESS;
}

EXPORT int nvrtcGetProgramLogSize(char *program, size_t *size) { return nvrtcGetPTXSize("", size); }
EXPORT int nvrtcGetProgramLog(char *program, char *log) { return nvrtcGetPTX("", log); }
