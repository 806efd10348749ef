/* A kernel starts only after all the blocks of earlier ones have, whichever stream those are on. So
 * each of a graph's small kernels would queue behind other graphs' large ones. */
#include <stdlib.h>

#include "loader.h"

enum { MAX_BLOCKS = 128 }; /* about one for each of a large GPU's multiprocessors */

static int is_small_kernel(const Driver *driver, CUgraphNode node) {
    int type;
    CUkernelNodeParams kernel = {0};
    if (driver->cuGraphNodeGetType(node, &type) || type != CU_GRAPH_NODE_TYPE_KERNEL) return 0;
    if (driver->cuGraphKernelNodeGetParams(node, &kernel)) return 0;
    return (size_t)kernel.grid[0] * kernel.grid[1] * kernel.grid[2] <= MAX_BLOCKS;
}

unsigned long long tc_put_small_kernels_first(const Driver *driver, CUgraph graph, size_t count) {
    CUlaunchAttributeValue highest = {0};
    if (!driver->has_priorities || driver->cuCtxGetStreamPriorityRange(NULL, &highest.priority))
        return 0;
    CUgraphNode *nodes = calloc(count, sizeof *nodes);
    if (!nodes || driver->cuGraphGetNodes(graph, nodes, &count)) count = 0;
    for (size_t i = 0; i < count; i++)
        if (is_small_kernel(driver, nodes[i]))
            driver->cuGraphKernelNodeSetAttribute(nodes[i], CU_LAUNCH_ATTRIBUTE_PRIORITY, &highest);
    free(nodes);
    return CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
}
