/* Stream capture. A graph is the list of the work that was queued, which a launch does in order. */
#include <stdlib.h>
#include <string.h>

#include "simulator.h"

typedef struct Node {
    struct Node *next;
    Work work;
    _Alignas(16) char arguments[];
} Node;

struct CUgraph_st {
    Node *first, **end;
    int references, is_spoiled, is_global;
    unsigned unsafe_calls_before;
};

/* While any capture is in the global mode, a wait on a thread that is not relaxed invalidates it. */
static _Atomic unsigned global_captures, unsafe_calls;
static __thread int thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static CUgraph capture_of(CUstream stream) {
    return (uintptr_t)stream > 2 ? stream->capture : NULL;
}

CUresult threadctx_sim_enqueue(CUstream stream, Work work, const void *arguments, size_t size) {
    CUgraph graph = capture_of(stream);
    if (!graph) return work(arguments);
    Node *node = calloc(1, sizeof *node + size);
    if (!node) return CUDA_ERROR_OUT_OF_MEMORY;
    node->work = work;
    memcpy(node->arguments, arguments, size);
    *graph->end = node;
    graph->end = &node->next;
    return CUDA_SUCCESS;
}

CUresult refuse_if_capturing(CUstream stream) {
    if (capture_of(stream))
        stream->capture->is_spoiled = 1;
    else if (global_captures && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL)
        unsafe_calls++;
    else
        return CUDA_SUCCESS;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

EXPORT CUresult cuThreadExchangeStreamCaptureMode(int *mode) {
    int previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamIsCapturing(CUstream stream, int *status) {
    NEEDS_STREAM(stream, context);
    *status = capture_of(stream) ? 1 + stream->capture->is_spoiled : 0;
    return CUDA_SUCCESS;
}

static CUresult release(CUgraph graph) {
    if (!graph) return CUDA_ERROR_INVALID_VALUE;
    if (--graph->references) return CUDA_SUCCESS;
    for (Node *node = graph->first, *next; node; node = next) {
        next = node->next;
        free(node);
    }
    free(graph);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamBeginCapture_v2(CUstream stream, int mode) {
    NEEDS_STREAM(stream, context);
    if ((uintptr_t)stream <= 2 || stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (!(stream->capture = calloc(1, sizeof *stream->capture))) return CUDA_ERROR_OUT_OF_MEMORY;
    stream->capture->end = &stream->capture->first;
    stream->capture->references = 1;
    stream->capture->unsafe_calls_before = unsafe_calls;
    global_captures += stream->capture->is_global = mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamEndCapture(CUstream stream, CUgraph *result) {
    CUgraph graph = capture_of(stream);
    if (!graph) return CUDA_ERROR_INVALID_VALUE;
    stream->capture = NULL; /* the capture ends even if the call fails */
    global_captures -= graph->is_global;
    graph->is_spoiled |= graph->is_global && graph->unsafe_calls_before != unsafe_calls;
    CUresult failure =
        graph->is_spoiled ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : injected(__func__);
    if (failure) release(graph);
    *result = failure ? NULL : graph;
    return failure;
}

EXPORT CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *count) {
    *count = 0;
    for (Node *node = graph->first; node; node = node->next) ++*count;
    return nodes ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

EXPORT CUresult cuGraphInstantiateWithFlags(CUgraph *result, CUgraph graph,
                                            unsigned long long flags) {
    NEEDS_CONTEXT(context);
    (*result = graph)->references++;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphLaunch(CUgraph graph, CUstream stream) {
    NEEDS_STREAM(stream, context);
    for (Node *node = graph->first; node; node = node->next) TRY(node->work(node->arguments));
    return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphDestroy(CUgraph graph) { return release(graph); }
EXPORT CUresult cuGraphExecDestroy(CUgraph graph) { return release(graph); }
