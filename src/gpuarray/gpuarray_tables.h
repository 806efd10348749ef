/* The binary interface of libgpuarray's three tables of operations, in their order.
 *
 * CALL(result, name, the context it works in, parameters, arguments) needs a current context.
 * PASS(name) makes no driver call that does.
 */
#ifndef THREADCTX_GPUARRAY_TABLES_H
#define THREADCTX_GPUARRAY_TABLES_H

#include "gpuarray.h"

typedef struct { GaContext *context; } Kernel, Comm;
typedef struct { char bytes[128]; } CliqueId;
typedef void *Pointer;

#define COPY_OP(CALL, name)                                                             \
    CALL(int, name, to->context, (Buffer *to, size_t at, Buffer *from, size_t start, size_t n), \
         (to, at, from, start, n))

#define BUFFER_OPS(CALL, PASS)                                                               \
    PASS(count_platforms)                                                                    \
    PASS(count_devices)                                                                      \
    PASS(init)                                                                               \
    CALL(void, deinit, c, (GaContext *c), (c))                                               \
    CALL(Pointer, alloc, c, (GaContext *c, size_t n, void *data, int flags), (c, n, data, flags)) \
    PASS(retain)                                                                             \
    CALL(void, release, b->context, (Buffer *b), (b))                                        \
    PASS(overlaps)                                                                           \
    COPY_OP(CALL, move)                                                                      \
    CALL(int, read, b->context, (void *to, Buffer *b, size_t at, size_t n), (to, b, at, n))  \
    CALL(int, write, b->context, (Buffer *b, size_t at, void *from, size_t n), (b, at, from, n)) \
    CALL(int, fill, b->context, (Buffer *b, size_t at, int byte), (b, at, byte))             \
    CALL(int, kernel_create, c,                                                              \
         (void *out, GaContext *c, unsigned parts, void *texts, void *lengths, void *name,   \
          unsigned n, void *types, int flags, void *log),                                    \
         (out, c, parts, texts, lengths, name, n, types, flags, log))                        \
    PASS(kernel_retain)                                                                      \
    CALL(void, kernel_release, k->context, (Kernel *k), (k))                                 \
    PASS(kernel_set_argument)                                                                \
    CALL(int, kernel_call, k->context,                                                       \
         (Kernel *k, unsigned rank, void *grid, void *block, size_t shared, void *arguments), \
         (k, rank, grid, block, shared, arguments))                                          \
    CALL(int, sync, b->context, (Buffer *b), (b))                                            \
    COPY_OP(CALL, transfer)                                                                  \
    CALL(int, property, c ? c : b ? b->context : k ? k->context : NULL,                      \
         (GaContext *c, Buffer *b, Kernel *k, int which, void *out), (c, b, k, which, out))  \
    PASS(error_text)

/* An operand is a buffer, an offset and a step; in a batch the first two are arrays. */
#define ONE(x, Step) Buffer *x, size_t x##_offset, Step x##_step
#define MANY(x) Buffer **x, size_t *x##_offset, size_t x##_step
#define STRIDED(x) ONE(x, size_t), ssize_t x##_stride
#define USE(x) x, x##_offset, x##_step
#define FIRST(x) (batch ? x[0]->context : NULL)
#define PRODUCT int order, int turn_a, int turn_b, size_t m, size_t n, size_t k
#define USE_PRODUCT order, turn_a, turn_b, m, n, k

#define DOT(CALL, name, Real)                                                               \
    CALL(int, name, x->context, (size_t n, ONE(x, size_t), ONE(y, size_t), Buffer *z, size_t at), \
         (n, USE(x), USE(y), z, at))
#define GEMV(CALL, name, Real)                                                              \
    CALL(int, name, a->context,                                                             \
         (int order, int turn, size_t m, size_t n, Real alpha, ONE(a, size_t), ONE(x, int), \
          Real beta, ONE(y, int)),                                                          \
         (order, turn, m, n, alpha, USE(a), USE(x), beta, USE(y)))
#define GEMM(CALL, name, Real)                                                              \
    CALL(int, name, a->context,                                                             \
         (PRODUCT, Real alpha, ONE(a, size_t), ONE(b, size_t), Real beta, ONE(c, size_t)),  \
         (USE_PRODUCT, alpha, USE(a), USE(b), beta, USE(c)))
#define GER(CALL, name, Real)                                                               \
    CALL(int, name, x->context,                                                             \
         (int order, size_t m, size_t n, Real alpha, ONE(x, int), ONE(y, int), ONE(a, size_t)), \
         (order, m, n, alpha, USE(x), USE(y), USE(a)))
#define GEMM_BATCH(CALL, name, Real)                                                        \
    CALL(int, name, FIRST(a),                                                               \
         (PRODUCT, Real alpha, MANY(a), MANY(b), Real beta, MANY(c), size_t batch),         \
         (USE_PRODUCT, alpha, USE(a), USE(b), beta, USE(c), batch))
#define GEMV_BATCH(CALL, name, Real)                                                        \
    CALL(int, name, FIRST(a),                                                               \
         (int order, int turn, size_t m, size_t n, Real alpha, MANY(a), MANY(x), Real beta, \
          MANY(y), size_t batch, int flags),                                                \
         (order, turn, m, n, alpha, USE(a), USE(x), beta, USE(y), batch, flags))
#define GER_BATCH(CALL, name, Real)                                                         \
    CALL(int, name, FIRST(x),                                                               \
         (int order, size_t m, size_t n, Real alpha, MANY(x), MANY(y), MANY(a), size_t batch, \
          int flags),                                                                       \
         (order, m, n, alpha, USE(x), USE(y), USE(a), batch, flags))
#define GEMM_3D(CALL, name, Real)                                                           \
    CALL(int, name, a->context,                                                             \
         (PRODUCT, Real alpha, STRIDED(a), STRIDED(b), Real beta, STRIDED(c), size_t batch), \
         (USE_PRODUCT, alpha, USE(a), a_stride, USE(b), b_stride, beta, USE(c), c_stride, batch))

/* Half, single and double precision. The half routines take float scalars. */
#define PRECISIONS(CALL, SHAPE, name) \
    SHAPE(CALL, h##name, float) SHAPE(CALL, s##name, float) SHAPE(CALL, d##name, double)

#define BLAS_OPS(CALL, PASS)                      \
    CALL(int, setup, c, (GaContext *c), (c))      \
    CALL(void, teardown, c, (GaContext *c), (c))  \
    PRECISIONS(CALL, DOT, dot)                    \
    PRECISIONS(CALL, GEMV, gemv)                  \
    PRECISIONS(CALL, GEMM, gemm)                  \
    PRECISIONS(CALL, GER, ger)                    \
    PRECISIONS(CALL, GEMM_BATCH, gemm_batch)      \
    PRECISIONS(CALL, GEMV_BATCH, gemv_batch)      \
    PRECISIONS(CALL, GER_BATCH, ger_batch)        \
    PRECISIONS(CALL, GEMM_3D, gemm_3d)

#define EXCHANGE Buffer *from, size_t start, Buffer *to, size_t at, size_t n, int type
#define USE_EXCHANGE from, start, to, at, n, type

#define COMM_OPS(CALL, PASS)                                                                  \
    CALL(int, create, c, (void *out, GaContext *c, CliqueId id, int size, int rank),          \
         (out, c, id, size, rank))                                                            \
    CALL(void, destroy, g->context, (Comm *g), (g))                                           \
    PASS(new_clique_id)                                                                       \
    PASS(get_size)                                                                            \
    PASS(get_rank)                                                                            \
    CALL(int, reduce, g->context, (EXCHANGE, int op, int root, Comm *g), (USE_EXCHANGE, op, root, g)) \
    CALL(int, all_reduce, g->context, (EXCHANGE, int op, Comm *g), (USE_EXCHANGE, op, g))     \
    CALL(int, reduce_scatter, g->context, (EXCHANGE, int op, Comm *g), (USE_EXCHANGE, op, g)) \
    CALL(int, broadcast, g->context, (Buffer *b, size_t at, size_t n, int type, int root, Comm *g), \
         (b, at, n, type, root, g))                                                           \
    CALL(int, all_gather, g->context, (EXCHANGE, Comm *g), (USE_EXCHANGE, g))

#define CALL_FIELD(type, name, context, parameters, arguments) type(*name) parameters;
#define PASS_FIELD(name) void (*name)(void *); /* the true type only of the two that retain */
typedef struct { BUFFER_OPS(CALL_FIELD, PASS_FIELD) } BufferOps;
typedef struct { BLAS_OPS(CALL_FIELD, PASS_FIELD) } BlasOps;
typedef struct { COMM_OPS(CALL_FIELD, PASS_FIELD) } CommOps;

_Static_assert(sizeof(BufferOps) == 21 * sizeof(void *), "21 buffer operations");
_Static_assert(sizeof(BlasOps) == 26 * sizeof(void *), "26 BLAS operations");
_Static_assert(sizeof(CommOps) == 10 * sizeof(void *), "10 collective operations");

/* A wrapper calls the `real_` table under GUARD(context), which the including file defines. */
#define RETURN_int return
#define RETURN_Pointer return
#define RETURN_void
#define SKIP(name)
#define DEFINE(table, type, name, context, parameters, arguments) \
    static type table##_##name parameters {                       \
        GUARD(context);                                           \
        RETURN_##type real_##table.name arguments;                \
    }
#define DEFINE_BUFFER(...) DEFINE(buffer, __VA_ARGS__)
#define DEFINE_BLAS(...) DEFINE(blas, __VA_ARGS__)
#define DEFINE_COMM(...) DEFINE(comm, __VA_ARGS__)
#define INSTALL_BUFFER(type, name, ...) our_buffer.name = buffer_##name;
#define INSTALL_BLAS(type, name, ...) if (real_blas.name) our_blas.name = blas_##name;
#define INSTALL_COMM(type, name, ...) our_comm.name = comm_##name;

#endif
