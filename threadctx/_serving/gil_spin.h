/* Passes the GIL from one serving thread to the next without putting either to sleep.
 *
 * Between two launches a thread needs the GIL for less time than it takes to wake a thread that has
 * slept on it. So a thread that is about to ask for it first spins, briefly, until it is free.
 * Python does not show who has the GIL, so these threads tell each other. One that has not come
 * back after a while is taken to have given it up elsewhere.
 *
 * This only ever delays a thread. waking.pyx alone includes it.
 */
#ifndef THREADCTX_GIL_SPIN_H
#define THREADCTX_GIL_SPIN_H

#include <Python.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>

#ifdef Py_GIL_DISABLED
#define GIL_SPIN_NS 0
#else
#define GIL_SPIN_NS 3000000 /* long enough to queue behind a worker and some callers */
#endif
#define GIL_CALLER_NS 100000 /* for which each is believed to have it */
#define GIL_WORKER_NS 500000
#define GIL_PENDING_NS 500000 /* one that may have to wait for some other thread */

static _Atomic long long gil_held_until, gil_next_until;
static __thread long long gil_own_mark;
static __thread int gil_is_worker;

static inline long long gil_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

/* Spins until the time in `*until` has passed, and sets it `span` ahead. Returns whether it did. */
static inline int gil_claim(_Atomic long long *until, long long span) {
    for (long long began = gil_now(), now = began; now - began < GIL_SPIN_NS; now = gil_now()) {
        long long mark = *until;
        if (now > mark && atomic_compare_exchange_strong(until, &mark, now + span))
            return 1;
        sched_yield(); /* the holder may be waiting for this core */
    }
    return 0;
}

/* Call it without the GIL. If it returns 1, call gil_note_taken once you have the GIL. */
static inline int gil_reserve(void) { return gil_claim(&gil_held_until, GIL_PENDING_NS); }

/* Of the callers that a batch wakes, one at a time is next. */
static inline void gil_become_next(void) { gil_claim(&gil_next_until, GIL_SPIN_NS); }
static inline void gil_stop_being_next(void) { gil_next_until = 0; }

static inline void gil_note_taken(void) {
    gil_held_until = gil_own_mark = gil_now() + (gil_is_worker ? GIL_WORKER_NS : GIL_CALLER_NS);
}

static inline void gil_note_dropped(void) {
    long long mark = gil_own_mark;
    atomic_compare_exchange_strong(&gil_held_until, &mark, 0);
}

#endif
