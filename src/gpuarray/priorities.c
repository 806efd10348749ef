/* A kernel starts only after all the blocks of earlier ones have, whichever stream those are on. So
 * each of a copy's small kernels would queue behind the other copies' large ones. */
#include <stdlib.h>

#include "shared.h"

enum { MOST_BLOCKS = 128 }; /* about one for each of a large GPU's multiprocessors */

static int is_small_kernel(CUgraphNode node) {
    int type;
    CUkernelNodeParams kernel = {0};
    if (driver->cuGraphNodeGetType(node, &type) || type != CU_GRAPH_NODE_TYPE_KERNEL) return 0;
    if (driver->cuGraphKernelNodeGetParams(node, &kernel)) return 0;
    return (size_t)kernel.grid[0] * kernel.grid[1] * kernel.grid[2] <= MOST_BLOCKS;
}

unsigned long long put_small_kernels_first(CUgraph graph) {
    size_t count;
    CUlaunchAttributeValue highest = {0};
    if (!driver->cuGraphKernelNodeGetParams || driver->cuGraphGetNodes(graph, NULL, &count) ||
        driver->cuCtxGetStreamPriorityRange(NULL, &highest.priority))
        return 0;
    CUgraphNode *nodes = calloc(count, sizeof *nodes);
    if (!nodes || driver->cuGraphGetNodes(graph, nodes, &count)) count = 0;
    for (size_t i = 0; i < count; i++)
        if (is_small_kernel(nodes[i]))
            driver->cuGraphKernelNodeSetAttribute(nodes[i], CU_LAUNCH_ATTRIBUTE_PRIORITY, &highest);
    free(nodes);
    return CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
}
