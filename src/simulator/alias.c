/* libcuda.so, the name that libgpuarray opens. A wheel cannot hold a symbolic link, and a copy
 * would be a second driver, so this library only depends on libcuda.so.1: dlsym looks there. */
#include "simulator.h"

CUresult cuInit(unsigned flags);
EXPORT CUresult (*const threadctx_sim_dependency)(unsigned) = cuInit;
