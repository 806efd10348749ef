"""Gives each call a replica and a thread, and sees that it ends. See DESIGN.md.

It is compiled so that no signal handler can come between taking a replica and giving it back.
"""

cimport cython

from threadctx._serving.batching cimport Batcher
from threadctx._serving.locks cimport AccessSet, LockRequest, acquire, holds, release, this_ident
from threadctx._serving.replicas cimport Replicas, Slot, Usage
from threadctx._serving.requests cimport Queue, Request, deliver
from threadctx._serving.waking cimport Signal, become_worker

import atexit
import contextvars
import os
import sys
import threading
import time
import weakref
from collections import Counter

from threadctx import _errors as errors
from threadctx._scope import entries
from threadctx._serving.backend import NotJoined
from threadctx._serving.row_check import ROWS_INTERACT, RowCheck

FAILS_JOINED = "calls that work alone fail together"

cdef object schedulers = weakref.WeakSet()
cdef AccessSet NOTHING = AccessSet()


@cython.final
cdef class Worker:
    """A replica's thread."""

    cdef Signal wake
    cdef list batch
    cdef bint is_asleep

    cdef int rouse(self) except -1:
        was_asleep, self.is_asleep = self.is_asleep, False
        return self.wake.post() if was_asleep else 0


@cython.final
cdef class Scheduler:
    cdef object backend, run, row_check, reasons, lock, unfinished
    cdef AccessSet reading
    cdef Queue queue
    cdef Replicas replicas
    cdef Batcher batcher
    cdef Worker timer  # it wakes now and then, to start the batches that have waited long enough
    cdef list threads  # those that the pool cannot finish without, once for each reason
    cdef Py_ssize_t max_batch_size, max_waiting, submitted, without_replica, calls, batches
    cdef readonly list slots
    cdef readonly bint is_closed
    cdef object __weakref__

    def __init__(self, backend, max_batch_size, max_waiting):
        self.backend, self.run, self.reading = backend, backend.run, backend.reading
        self.row_check, self.reasons, self.slots = RowCheck(backend), Counter(), []
        self.max_batch_size = max_batch_size
        self.max_waiting = sys.maxsize if max_waiting is None else max_waiting
        self.start_afresh()
        schedulers.add(self)

    def start_afresh(self):
        """Also in a forked child, which has none of the other threads."""
        cdef Slot slot
        self.lock, self.unfinished, self.threads = threading.RLock(), threading.Lock(), []
        self.queue, self.replicas, self.timer = Queue(), Replicas(), None
        self.batcher = Batcher(self.queue, self.replicas, self.max_batch_size, self.max_waiting)
        self.submitted = self.without_replica = 0
        for slot in self.slots:
            slot.users, slot.holder, slot.assignee, slot.key, slot.worker = 0, 0, 0, None, None
            self.replicas.add(slot)
        self.slots = self.replicas.slots
        if self.backend is not None:
            self.unfinished.acquire()

    def add(self, replica):
        slot = Slot(replica, self.backend.device_of(replica), self.reading)
        with self.lock:
            self.check_open()
            self.replicas.add(slot)
            failed = self.dispatch()
        self.finish(failed)

    cdef int check_open(self) except -1:
        if self.is_closed:
            raise errors.ThreadCtxError(errors.POOL_IS_CLOSED)
        return 0

    def call(self, call):
        """Runs it on this thread if a replica is free, and otherwise waits for a worker to."""
        cdef size_t me = this_ident()
        cdef Slot slot = None
        key = call.key if self.max_batch_size > 1 else None
        if holds(self.reading) or self.is_stuck_behind(call, me):
            return self.call_on(None, call)
        with self.lock:
            self.check_open()
            if not self.queue.size and not self.batcher.should_grow(key, 1):
                slot = self.replicas.first_free()
            if slot is not None:
                self.assign(slot, key, call)
                self.batcher.load += 1
                self.threads.append(me)
                slot.assignee = me
        if slot is None:
            return self.wait_for(Request(call))
        try:
            return self.use(slot, self.run, (call,))[0]
        finally:
            with self.lock:
                self.unassign(slot, call)
                self.count(slot, call, 1)
                self.batcher.load -= 1
                self.threads.remove(me)
            if self.queue.size or self.is_closed:
                self.go_on(0)

    cdef bint is_stuck_behind(self, call, size_t me) except -1:
        """Whether calls that need no replica have taken the places that this one could get."""
        if not self.without_replica or not call.uses_replica:
            return False
        return self.without_replica == len(self.slots) or me in self.threads

    def call_on(self, Slot slot, call, function=None):
        """Runs it on this thread, ahead of the queue, on `slot` or else on the least used one.

        `function(replica, calls)` takes the place of the back end's `run`, and is not counted.
        """
        cdef size_t me = this_ident()
        with self.lock:
            if self.backend is None:
                self.check_open()
            if slot is None:
                slot = self.replicas.least_used(me) or self.slots[0]
            self.replicas.enter(slot)
            self.threads.append(me)
        try:
            return self.use(slot, function or self.run, (call,))[0]
        finally:
            with self.lock:
                self.replicas.leave(slot)
                self.count(slot, call, function is None)
            self.go_on(me)

    cdef object wait_for(self, Request request):
        request.has_caller = True
        try:
            self.enqueue(request, True)
            return request.result()
        finally:
            with self.lock:
                request.has_caller = False
                self.batcher.returning -= request.is_returning
                self.batcher.load -= request.is_returning + self.queue.remove(request)
            if not self.batcher.returning:
                self.go_on(0)

    def submit(self, Request request, bint is_limited=True):
        """A worker runs it, unless the workers may be waiting for a lock that this thread has."""
        if not holds(self.reading):
            request.is_submitted = True
            self.enqueue(request, is_limited)
            return request
        self.check_open()
        try:
            if has_started(request):
                request.value = self.call_on(None, request.call)
        except Exception as error:
            request.error = error
        deliver([request])
        return request

    cdef int enqueue(self, Request request, bint is_limited) except -1:
        key = request.call.key if self.max_batch_size > 1 else None
        if key is not None and self.row_check.refused_at is not None and self.row_check.refuses():
            self.reasons[ROWS_INTERACT] += 1
            key = None
        request.set_key(key)
        with self.lock:
            self.check_open()
            self.queue.add(request)
            self.batcher.load += 1
            self.submitted += request.is_submitted
            request.options = self.slots
            failed = self.dispatch()
            is_refused = is_limited and self.queue.size > self.max_waiting and self.drop(request)
        self.finish(failed)
        if is_refused:
            raise errors.PoolFullError(
                f"The pool has {self.max_waiting} calls waiting, which is its max_waiting. "
                "Try again later, or raise that."
            )
        return 0

    cdef bint drop(self, Request request) except -1:
        if not self.queue.remove(request):
            return False
        self.batcher.load -= 1
        self.submitted -= request.is_submitted
        request.call = request.context = request.future = request.options = None
        return True

    def withdraw(self, Request request):
        """Drops a submitted call, unless it has started. Returns whether it did."""
        with self.lock:
            was_waiting = self.drop(request)
        self.go_on(0)
        return was_waiting

    cdef int assign(self, Slot slot, key, call) except -1:
        self.without_replica += not call.uses_replica
        slot.key = key
        self.replicas.enter(slot)
        return 0

    cdef int unassign(self, Slot slot, call) except -1:
        self.without_replica -= not call.uses_replica
        slot.key, slot.assignee = None, 0
        self.replicas.leave(slot)
        return 0

    cdef int count(self, Slot slot, call, Py_ssize_t served) except -1:
        if served and call.uses_replica:
            self.calls, self.batches = self.calls + served, self.batches + 1
            slot.usage.calls += served
        return 0

    cpdef use(self, Slot slot, function, calls):
        """Calls `function(replica, calls)` under the replica's lock."""
        cdef bint uses_replica = calls[0].uses_replica
        cdef size_t me = this_ident()
        cdef LockRequest lock = acquire(slot.access if uses_replica else NOTHING)
        while uses_replica and slot.holder:  # that lock lets in its own thread, and its greenlets
            release(lock)
            if slot.holder == me:
                raise errors.ThreadCtxError(errors.ENDLESS_WAIT)
            time.sleep(0.001)
            lock = acquire(slot.access)
        try:
            if uses_replica:
                slot.holder = me
            return function(slot.replica, calls)
        finally:
            if uses_replica:
                slot.holder = 0
            release(lock)

    cdef list dispatch(self):
        """Starts every batch that can start. Returns requests that have failed, for `finish`."""
        cdef Slot slot
        cdef Request request
        while self.queue.size and self.replicas.busy < len(self.slots):
            group = self.batcher.next_group()
            if group is None and self.timer is not None:
                break
            slot = self.replicas.first_free() if group is not None else self.last_free()
            if slot.worker is None:
                if (error := self.start_worker(slot)) is not None:
                    return self.fail_queue(error)
                continue
            if group is None:
                self.timer = slot.worker
            else:
                request = next(iter(self.queue.groups[group]))
                self.assign(slot, None if request.key is None else request.call.key, request.call)
                (<Worker>slot.worker).batch = self.batcher.take(group)
                for request in (<Worker>slot.worker).batch:
                    request.options = [slot]
            (<Worker>slot.worker).rouse()
        return None

    cdef Slot last_free(self):
        """The least likely to be given a batch."""
        return [slot for slot in self.slots if not (<Slot>slot).users][-1]

    cdef object start_worker(self, Slot slot):
        """Returns the error if it cannot. A signal handler may run here."""
        cdef Worker worker = Worker.__new__(Worker)
        cdef size_t me = this_ident()
        worker.wake = Signal()
        self.threads.append(me)
        try:
            threading.Thread(None, self.work, "threadctx pool", (slot, worker), daemon=True).start()
        except BaseException as error:
            return error  # if the thread has started after all, it finds that it has no slot
        finally:
            self.threads.remove(me)
        slot.worker = slot.worker or worker

    cdef list fail_queue(self, error):
        """No thread could start. While a replica is busy, the end of its call will try again."""
        cdef Request request
        cdef list failed = []
        while self.queue.size and not self.replicas.busy:
            failed += self.batcher.take(next(iter(self.queue.groups)))
        for request in failed:
            request.error = errors.ThreadCtxError(errors.NO_THREAD.format(error))
        self.settle(failed)
        return [error, *failed]

    cdef int finish(self, list failed) except -1:
        """Outside the lock, it reports what `dispatch` returned."""
        if failed is not None:
            self.hand_over([each for each in failed[1:] if has_started(each)], failed[1:])
            if not isinstance(failed[0], Exception) and is_main_thread():
                raise failed[0]
        return 0

    cdef int settle(self, list batch) except -1:
        cdef Request request
        for request in batch:
            request.options, request.is_returning = None, request.has_caller
            self.batcher.returning += request.has_caller
            self.batcher.load -= not request.has_caller
        return 0

    cdef int hand_over(self, list started, list batch) except -1:
        """Gives the outcomes to the callers. Until then, the program must not end."""
        deliver(started)
        with self.lock:
            self.submitted -= sum([(<Request>request).is_submitted for request in batch])
        return 0

    def work(self, Slot slot, Worker worker):
        try:
            entries.unbind_thread()  # it may have inherited a GPU, or an update
        except errors.ThreadCtxError:
            pass  # each call binds for itself, and reports a GPU that has failed
        become_worker()
        contextvars.Context().run(self.keep_serving, slot, worker)

    def keep_serving(self, Slot slot, Worker worker):
        cdef size_t me = this_ident()
        cdef bint is_due = False
        while True:
            with self.lock:
                if slot.worker is not worker:
                    return
                failed = None
                if self.timer is worker and (is_due or worker.batch is not None):
                    self.timer = None
                    failed = self.dispatch()
                batch, worker.batch, worker.is_asleep = worker.batch, None, worker.batch is None
                timeout = self.batcher.patience if self.timer is worker else 0
                if batch is not None:
                    slot.assignee = me
                    self.threads.append(me)
            self.finish(failed)
            is_due = batch is None and not worker.wake.wait(timeout)
            if batch is not None:
                self.serve(slot, batch)
                batch = None
                self.go_on(me)

    cdef int serve(self, Slot slot, list batch) except -1:
        cdef Request request
        cdef double began = time.monotonic()
        started = [request for request in batch if has_started(request)]
        reason = self.run_joined(slot, started) if len(started) > 1 else ""
        for request in started if reason is not None else ():
            try:
                request.value = request.context.run(self.use, slot, self.run, (request.call,))[0]
            except BaseException as error:
                request.error, reason = error, ""
        with self.lock:
            if reason:
                self.reasons[reason] = self.reasons.get(reason, 0) + len(started)
            self.batcher.note_duration(time.monotonic() - began)
            call = (<Request>batch[0]).call
            self.unassign(slot, call)
            self.count(slot, call, len(started))
            self.settle(batch)
            failed = self.dispatch()
        self.hand_over(started, batch)
        self.batcher.batches_per_gpu = self.backend.batches_per_gpu
        return self.finish(failed)

    cdef object run_joined(self, Slot slot, list batch):
        """Returns why the calls must run apart, or None once each has its result."""
        cdef Request request
        try:
            results = self.use(slot, self.row_check.run, [request.call for request in batch])
        except NotJoined as refusal:
            return str(refusal)
        except BaseException:
            return FAILS_JOINED
        for request, result in zip(batch, results):
            request.value = result

    cdef int go_on(self, size_t leaving) except -1:
        """A replica may be free, or the last call of a closed pool may have ended."""
        with self.lock:
            if leaving:
                self.threads.remove(leaving)
            failed = self.dispatch()
        try:
            return self.finish(failed)
        finally:
            if self.is_closed:
                self.free_if_idle()

    def close(self, bint wait):
        """It does not wait if the pool needs this thread, as in a replica or a signal handler."""
        if self.lock._is_owned():  # the collector has run a handler in the middle of a change
            self.is_closed = True
            return False
        with self.lock:
            self.is_closed = True
            wait = wait and this_ident() not in self.threads and not holds(self.reading)
        self.free_if_idle()
        if wait:
            with self.unfinished:
                pass
        return wait

    cdef int free_if_idle(self) except -1:
        cdef Slot slot
        cdef size_t me = this_ident()
        with self.lock:
            if self.queue.size or self.replicas.busy or self.threads or self.backend is None:
                return 0
            backend, replicas = self.backend, [slot.replica for slot in self.slots]
            self.backend = self.run = self.reading = None
            self.threads.append(me)
            for slot in self.slots:
                worker, slot.worker, slot.replica, slot.access = slot.worker, None, None, None
                if worker is not None:
                    (<Worker>worker).rouse()
        try:
            backend.free(replicas)
        finally:
            self.threads.remove(me)
            self.unfinished.release()
        return 0

    def stats(self):
        usages = self.replicas.usages.copy()
        return {
            "calls": self.calls,
            "batches": self.batches,
            "waiting": self.queue.size,
            "devices": {gpu: (<Usage>usages[gpu]).calls for gpu in usages if gpu is not None},
            "not_batched_because": dict(self.reasons),
        }


cdef bint has_started(Request request) except -1:
    """False if its future was cancelled just as it left the queue."""
    return request.future is None or request.future._start()


cdef bint is_main_thread() except -1:
    return threading.current_thread() is threading.main_thread()


def start_all_afresh():
    for scheduler in schedulers:
        scheduler.start_afresh()


def finish_submitted_calls():
    cdef Scheduler scheduler
    for scheduler in list(schedulers):
        if scheduler.submitted:
            scheduler.close(True)


os.register_at_fork(after_in_child=start_all_afresh)
atexit.register(finish_submitted_calls)
