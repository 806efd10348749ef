"""Gives each call a replica and a thread, and sees that it ends. See DESIGN.md.

It is compiled so that no signal handler can come between taking a replica and giving it back.
"""

cimport cython

from threadctx._serving.batching cimport Batcher
from threadctx._serving.locks cimport AccessSet, LockRequest, acquire, holds, release, this_ident
from threadctx._serving.meter cimport Meter
from threadctx._serving.replicas cimport Replicas, Slot, Usage
from threadctx._serving.requests cimport Call, Queue, Request, deliver
from threadctx._serving.waking cimport dropped_gil, now
from threadctx._serving.workers cimport Worker

import atexit
import copy
import os
import sys
import threading
import time
import weakref
from concurrent.futures import CancelledError

from threadctx import _errors as errors
from threadctx._gpus import health
from threadctx._gpus.outcomes import Outcomes
from threadctx._gpus.sticky_errors import sticky_error
from threadctx._scope.scope import gpu_context
from threadctx._serving.backend import NotJoined

FAILED_JOINED = "its batch failed"
NO_MATCH = "no other waiting call had the same shapes and options"
INTERRUPTED = "The pool was interrupted."
FULL = "The pool has no room: its max_waiting is {}. Try again later, or raise that."
TOO_LATE = "The call waited for {:g} s, which is the queue_timeout. Try again later, or raise that."

cdef double EXIT_PATIENCE = 5  # seconds for a call that nobody waits for, as Python exits
cdef double DROP_CHECK = 0.05  # seconds between looks for streams that have been dropped
cdef object schedulers = weakref.WeakSet()
cdef AccessSet NOTHING = AccessSet()


@cython.final
cdef class Scheduler:
    cdef object backend, run, streams, outcomes, sticky, lock, unfinished
    cdef AccessSet reading
    cdef Queue queue, raw_queue
    cdef Replicas replicas
    cdef Slot preprocessor
    cdef Batcher batcher
    cdef Worker timer  # it starts the batches that have waited long enough, and drops late calls
    cdef list workers  # all that have been started
    cdef list threads  # those that the pool cannot finish without, other than slots' assignees
    cdef Py_ssize_t max_batch_size, max_waiting, submitted, without_replica
    cdef double queue_timeout
    cdef bint joins, has_own_threads
    cdef readonly Meter meter
    cdef readonly list slots
    cdef readonly bint is_closed
    cdef object __weakref__

    def __init__(self, backend, max_batch_size, max_waiting, queue_timeout):
        self.backend, self.run, self.reading = backend, backend.run, backend.reading
        self.streams, self.has_own_threads = backend.streams, backend.has_own_threads
        self.meter, self.slots = Meter(), []
        self.max_batch_size, self.joins = max_batch_size, max_batch_size > 1
        self.max_waiting = sys.maxsize if max_waiting is None else max_waiting
        self.queue_timeout = queue_timeout or 0
        self.start_afresh()
        schedulers.add(self)

    def start_afresh(self):
        """Also in a forked child, which has none of the other threads."""
        cdef Slot slot
        self.lock, self.unfinished, self.outcomes = threading.RLock(), threading.Lock(), Outcomes()
        self.replicas = Replicas()
        self.batcher = Batcher(self.replicas, self.max_batch_size, self.max_waiting,
                               self.queue_timeout)
        self.queue, self.raw_queue = self.batcher.queue, self.batcher.raw_queue
        self.preprocessor = self.batcher.preprocessor
        self.timer, self.workers, self.threads = None, [], []
        self.submitted = self.without_replica = 0
        for slot in self.slots:
            slot.users = slot.holder = slot.assignee = slot.is_bulk = 0
            slot.key = slot.worker = None
            self.replicas.add(slot)
        self.slots = self.replicas.slots
        if self.backend is not None:
            self.batcher.bulk_per_gpu = self.backend.bulk_per_gpu
            self.unfinished.acquire()

    def add(self, replica):
        slot = Slot(replica, self.backend.device_of(replica), self.reading)
        with self.lock:
            self.check_open()
            self.replicas.add(slot)
            if self.has_own_threads:  # now, since no thread can start once Python is exiting
                self.start_worker(slot)
        self.go_on(0)

    cdef int check_open(self) except -1:
        if self.is_closed:
            raise errors.ThreadCtxError(errors.POOL_IS_CLOSED)
        if self.sticky is not None:
            raise copy.copy(self.sticky)
        return 0

    def call(self, Call call):
        """Runs it on this thread if it may and a replica is free. Otherwise a worker does."""
        cdef size_t me = this_ident()
        cdef Slot slot = None
        cdef double seconds
        cdef bint has_failed = True
        if holds(self.reading) or self.is_stuck_behind(call, me):
            return self.call_on(None, call)
        if call.is_raw and self.batcher.load < len(self.slots) and not self.raw_queue.size:
            call = self.preprocess_here(call, False)
        with self.lock:
            self.check_open()
            if not (self.has_own_threads or self.queue.size or call.is_raw or (
                    self.joins and self.batcher.should_grow(call, 1, False))):
                slot = self.replicas.first_free()
            if slot is not None:
                self.assign(slot, call, False)
                self.batcher.load += 1
                slot.assignee = me
        if slot is None:
            return self.wait_for(Request(call))
        seconds = now()
        try:
            result, has_failed = self.use(slot, self.run, (call,))[0], False
            if len(self.replicas.usages) > 1:
                self.outcomes.succeeded(slot.device, now() - seconds)
            return result
        except Exception as error:
            self.note_failure(slot, error)
            raise
        finally:
            seconds = now() - seconds
            with self.lock:
                self.unassign(slot, call)
                self.count(slot, call, 1, seconds)
                self.meter.waits.add(0)
                self.meter.errors += has_failed
                self.batcher.load -= 1
            if self.batcher.waiting() or self.is_closed:
                self.go_on(0)

    cdef Call preprocess_here(self, Call call, bint must):
        """Unless it `must`, it leaves the call raw if another is being preprocessed."""
        with self.lock:
            if self.backend is None or self.preprocessor.users and not must:
                return call
            self.preprocessor.users += 1
            self.threads.append(this_ident())
        try:
            return self.use(self.preprocessor, self.backend.preprocess, (call,))[0]
        except BaseException:
            self.meter.errors += 1
            raise
        finally:
            with self.lock:
                self.preprocessor.users -= 1
            self.go_on(this_ident())

    cdef bint is_stuck_behind(self, Call call, size_t me) except -1:
        """Whether calls that need no replica have taken the places that this one could get."""
        if not self.without_replica or not call.uses_replica:
            return False
        return self.without_replica == len(self.slots) or self.needs(me)

    cdef bint needs(self, size_t thread) except -1:
        """Whether the pool cannot finish without it."""
        for slot in self.slots:
            if (<Slot>slot).assignee == thread:
                return True
        return thread in self.threads

    def call_on(self, Slot slot, Call call, function=None):
        """Runs it ahead of the queue, on `slot` or else on the least used one.

        `function(replica, calls)` takes the place of the back end's `run`, and is not counted.
        """
        cdef size_t me = this_ident()
        cdef double began = now()
        if call.is_raw:
            call = self.preprocess_here(call, True)
        with self.lock:
            if self.backend is None:
                self.check_open()
            if slot is None:
                slot = self.replicas.least_used(me) or self.slots[0]
            self.replicas.enter(slot)
            self.threads.append(me)
        try:
            if self.has_own_threads:
                return self.start_on(slot, Request(call), function or self.run).result()
            return self.use(slot, function or self.run, (call,))[0]
        finally:
            with self.lock:
                self.replicas.leave(slot)
                self.count(slot, call, function is None, now() - began)
                self.threads.remove(me)
            if self.batcher.waiting() or self.is_closed:
                self.go_on(0)

    def hold(self, Slot slot):
        """Keeps a replica that is in use from other calls, until `let_go`."""
        with self.lock:
            self.replicas.enter(slot)

    def let_go(self, Slot slot):
        with self.lock:
            self.replicas.leave(slot)
        self.go_on(0)

    def start_on(self, Slot slot, Request request, function):
        """Has a held replica's own thread run it. It takes no lock, so a finaliser may call it."""
        cdef Worker worker = slot.worker
        request.function, request.options = function, [slot]
        if worker is None:
            self.serve_pinned(slot, request)
        else:
            worker.pinned.append(request)
            worker.wake.post()
        return request

    cdef object wait_for(self, Request request):
        request.has_caller = True
        try:
            self.enqueue([request])
            return request.result()
        finally:
            with self.lock:
                self.drop(request)
                request.has_caller = False
                self.batcher.returning -= request.is_returning
                self.batcher.load -= request.is_returning
            if not self.batcher.returning and (self.batcher.waiting() or self.is_closed):
                self.go_on(0)

    def submit(self, list requests):
        """Workers run them, unless the workers may be waiting for a lock that this thread has."""
        cdef Request request
        if not holds(self.reading):
            for request in requests:
                request.is_submitted = True
            self.enqueue(requests)
            return
        self.check_open()
        request = requests[0]
        if request.folded is not None:
            request.unfolded = requests
            request.unfold()
        for request in requests:
            try:
                if has_started(request):
                    request.value = self.call_on(None, request.own_call())
            except Exception as error:
                request.error = error
        deliver(requests)

    cdef int enqueue(self, list requests) except -1:
        """All of them, or none if the pool is full. An idle pool takes any number."""
        cdef Request request
        cdef double arrived = now()
        cdef Py_ssize_t count = 0
        cdef bint is_refused
        for request in requests:
            count += request.count
            request.set_call(request.call, self.joins)
            request.arrived, request.streams, request.options = arrived, self.streams, self.slots
        with self.lock:
            self.check_open()
            waiting = self.queue.limited + self.raw_queue.limited
            is_refused = request.is_limited and waiting + count > self.max_waiting and (
                waiting or self.replicas.busy == len(self.slots))
            if is_refused:
                self.meter.rejected += count
            else:
                siblings = requests[:] if len(requests) > 1 else None
                for request in requests:
                    # Both lists form reference cycles, so only an accepted request gets them.
                    request.siblings = siblings
                    request.unfolded = None if request.folded is None else requests
                    self.batcher.queue_for(request.call).add(request)
                    self.batcher.load += not request.is_bulk
                    self.submitted += request.is_submitted * request.count
                failed = self.dispatch(request.call.is_raw)
                for request in requests:
                    request.has_waited = request.group is not None
        if is_refused:
            raise errors.PoolFullError(FULL.format(self.max_waiting))
        return self.finish(failed)

    cdef bint unqueue(self, Request request) except -1:
        if request.group is None:
            return False
        self.batcher.queue_for(request.call).remove(request)
        return True

    cdef bint drop(self, Request request) except -1:
        if not self.unqueue(request):
            return False
        self.batcher.load -= not request.is_bulk
        self.submitted -= request.is_submitted * request.count
        request.future = None
        request.forget()
        return True

    def withdraw(self, Request request):
        """Drops a submitted call, unless it has started. Returns whether it did."""
        with self.lock:
            was_waiting = self.drop(request)
        if was_waiting and self.is_closed:
            self.go_on(0)
        return was_waiting

    def cancel_waiting(self):
        cdef Request request
        with self.lock:
            waiting = self.fail(self.batcher.everything(), CancelledError, INTERRUPTED)
        for request in waiting:
            if request.future is not None:
                request.future.cancel()
        self.finish([None, *waiting])

    cdef list fail(self, list requests, kind, message):
        """Takes waiting requests out of the queue, to be handed over with an error."""
        cdef Request request
        for request in requests:
            self.unqueue(request)
            request.error = kind(message)
        self.settle(requests)
        return requests

    cdef int assign(self, Slot slot, Call call, bint is_bulk) except -1:
        if slot is self.preprocessor:
            slot.users += 1
            return 0
        self.without_replica += not call.uses_replica
        slot.key, slot.is_bulk = call.key, is_bulk
        self.replicas.enter(slot)
        return 0

    cdef int unassign(self, Slot slot, Call call) except -1:
        self.without_replica -= not call.uses_replica
        slot.key, slot.is_bulk, slot.assignee = None, False, 0
        self.replicas.leave(slot)
        return 0

    cdef int count(self, Slot slot, Call call, Py_ssize_t served, double seconds) except -1:
        if served and call.uses_replica:
            self.meter.sizes.add(served)
            self.meter.runs.add(seconds)
            slot.usage.calls += served
        return 0

    cpdef use(self, Slot slot, function, calls):
        """Calls `function(replica, calls)` under the replica's lock."""
        cdef bint uses_replica = (<Call>calls[0]).uses_replica
        cdef LockRequest lock = acquire(slot.access if uses_replica else NOTHING)
        while uses_replica and slot.holder:  # that lock lets in its own thread, and its greenlets
            release(lock)
            if slot.holder == lock.ident:
                raise errors.ThreadCtxError(errors.ENDLESS_WAIT)
            time.sleep(0.001)
            lock = acquire(slot.access)
        try:
            if uses_replica:
                slot.holder = lock.ident
            return function(slot.replica, calls)
        finally:
            if uses_replica:
                slot.holder = 0
            release(lock)

    cdef list dispatch(self, bint only_raw=False):
        """Starts every batch that can start. Returns requests that have failed, for `finish`."""
        cdef Slot slot
        cdef Queue queue
        cdef Request first
        cdef bint needs_timer = self.queue_timeout != 0
        for queue in (self.queue, self.raw_queue):
            while queue.size and (not self.preprocessor.users if queue is self.raw_queue
                                  else self.replicas.busy < len(self.slots) and not only_raw):
                slot = self.preprocessor
                if (first := self.batcher.next_in(queue)) is not None and queue is self.queue:
                    slot = self.replicas.first_free()
                if first is None or slot is None:
                    needs_timer = True
                    break
                if slot.worker is None:
                    if (error := self.start_worker(slot)) is not None:
                        return self.fail_queue(error)
                    continue  # a signal handler may have run meanwhile
                self.assign(slot, first.call, first.is_bulk)
                (<Worker>slot.worker).batch, options = self.batcher.take(queue, first), [slot]
                for first in (<Worker>slot.worker).batch:
                    first.options = options
                (<Worker>slot.worker).rouse()
        if needs_timer and self.batcher.waiting():
            if self.timer is None and (error := self.start_worker(None)) is not None:
                return self.fail_queue(error)
            self.timer.rouse()
        return None

    cdef object start_worker(self, Slot slot):
        """With None, the timer. Returns the error if it cannot. A signal handler may run here."""
        cdef size_t me = this_ident()
        cdef Worker worker
        self.threads.append(me)
        try:
            worker = Worker(self.keep_time) if slot is None else Worker(self.keep_serving, slot)
        except BaseException as error:
            return error
        finally:
            self.threads.remove(me)
        self.workers.append(worker)
        if (self.timer if slot is None else slot.worker) is not None:
            worker.retire()
        elif slot is None:
            self.timer = worker
        else:
            slot.worker = worker

    cdef list fail_queue(self, error):
        """No thread could start. While a call is running or returning, its end will try again."""
        if self.replicas.busy or self.preprocessor.users or self.batcher.returning:
            return [error]
        waiting = self.batcher.everything()
        return [error, *self.fail(waiting, errors.ThreadCtxError, errors.NO_THREAD.format(error))]

    cdef int finish(self, list failed) except -1:
        """Outside the lock, it reports what `dispatch` returned."""
        if failed is not None:
            self.hand_over([each for each in failed[1:] if has_started(each)], failed[1:])
            if not isinstance(failed[0], (Exception, type(None))) and is_main_thread():
                raise failed[0]
        return 0

    cdef int settle(self, list batch) except -1:
        cdef Request request
        for request in batch:
            request.options, request.is_returning = None, request.has_caller
            self.batcher.returning += request.has_caller
            self.batcher.load -= not request.has_caller and not request.is_bulk
        return 0

    cdef int hand_over(self, list started, list batch) except -1:
        """Gives the outcomes to the callers. Until then, the program must not end."""
        cdef Py_ssize_t submitted = 0
        deliver(started)
        for request in batch:
            submitted += (<Request>request).is_submitted * (<Request>request).count
        if submitted:
            with self.lock:
                self.submitted -= submitted
        return 0

    def keep_time(self, Worker worker):
        while not worker.is_retired:
            with self.lock:
                worker.is_asleep = False
                late = self.take_late()
                failed = self.dispatch()
                worker.is_asleep = not self.batcher.waiting()
                timeout = 0 if worker.is_asleep else self.batcher.patience
            self.finish([None, *late])
            self.finish(failed)
            if late:
                self.go_on(0)
            late = failed = None
            worker.wake.wait(timeout)

    cdef list take_late(self):
        """Each queue has its own clock, or an overload would drop all that it had preprocessed."""
        cdef Queue queue
        cdef list late = []
        for queue in (self.queue, self.raw_queue):
            while whole := queue.first_late():
                late += self.fail(whole, errors.PoolFullError, TOO_LATE.format(self.queue_timeout))
        for request in late:
            self.meter.rejected += (<Request>request).count
        return late

    def keep_serving(self, Worker worker, Slot slot):
        cdef size_t me = this_ident()
        while True:
            while worker.pinned:
                self.serve_pinned(slot, worker.pinned.popleft())
            with self.lock:
                batch, worker.batch, worker.is_asleep = worker.batch, None, worker.batch is None
                if batch is not None:
                    slot.assignee = me
                    self.threads.append(me)
            if batch is not None:
                self.preprocess(batch) if slot is self.preprocessor else self.serve(slot, batch)
                batch = None
                self.go_on(me)
            elif worker.is_retired:
                return
            elif self.streams:
                worker.wake.wait(DROP_CHECK)
                self.streams.notice_drops()
            else:
                worker.wake.wait(0)

    cdef int serve_pinned(self, Slot slot, Request request) except -1:
        with self.lock:
            self.threads.append(this_ident())
        self.run_batch(slot, request.function, [request], None)
        deliver([request])
        return self.go_on(this_ident())

    cdef int preprocess(self, list batch) except -1:
        cdef Request request
        cdef list bad = []
        dropped_gil()  # a tokenizer releases the GIL unseen, so no thread should spin for this one
        self.run_batch(self.preprocessor, self.backend.preprocess, batch, None)
        for request in batch:
            if request.error is None:
                call, request.value = request.value, None
                request.set_call(call, self.joins)
        with self.lock:
            self.preprocessor.users -= 1
            for request in batch:
                request.options = self.slots
                bad.append(request) if request.error is not None else self.queue.add(request)
            self.meter.errors += len(bad)
            self.settle(bad)
        return self.finish([None, *bad])

    cdef int serve(self, Slot slot, list batch) except -1:
        cdef Request request
        cdef Call call = (<Request>batch[0]).call
        cdef double began = now(), seconds
        cdef Py_ssize_t failures = 0
        cdef list reasons = [], started = [request for request in batch if has_started(request)]
        if started:
            self.run_batch(slot, self.run, started, reasons)
        if len(started) == 1 and self.joins and (<Request>started[0]).has_waited:
            reasons.append(call.skip_reason or NO_MATCH)
        seconds = now() - began
        for request in started:
            failures += request.error is not None
        if failures and failures == len(started):
            self.note_failure(slot, request.error)
        elif started and len(self.replicas.usages) > 1:
            self.outcomes.succeeded(slot.device, seconds)
        with self.lock:
            for reason in reasons:
                self.meter.note_alone(reason)
            for request in started:
                self.meter.waits.add(began - request.arrived)
            self.meter.errors += failures
            if started and not failures:
                self.batcher.note_duration(started, seconds)
            self.unassign(slot, call)
            self.count(slot, call, len(started), seconds)
            self.settle(batch)
            failed = self.dispatch()
        self.hand_over(started, batch)
        self.batcher.batches_per_gpu = self.backend.batches_per_gpu
        return self.finish(failed)

    cdef int run_batch(self, Slot slot, function, list batch, list reasons) except -1:
        """Gives each request its value or error. `reasons` gets why any of them ran alone."""
        cdef Request request = batch[0]
        cdef bint halves = True
        try:
            if self.sticky is not None and request.function is None:
                raise copy.copy(self.sticky)
            calls = [(<Request>each).own_call() for each in batch]
            if len(batch) == 1:
                results = request.context.run(self.use, slot, function, calls)
            else:
                results = self.use(slot, function, calls)
            for request, result in zip(batch, results):
                request.value = result
            return 0
        except BaseException as error:
            if not isinstance(error, NotJoined):
                self.notice_sticky_error(slot)
            if len(batch) == 1:
                request.error = error
                return 0
            reason = error.args[0] if isinstance(error, NotJoined) else FAILED_JOINED
            halves = not isinstance(error, NotJoined) or error.halves
        middle = len(batch) // 2
        for part in (batch[:middle], batch[middle:]) if halves else [[each] for each in batch]:
            self.run_batch(slot, function, part, reasons)
            if len(part) == 1 and reasons is not None:
                reasons.append(reason)
        return 0

    cdef int note_failure(self, Slot slot, error) except -1:
        self.notice_sticky_error(slot)
        if self.sticky is None and len(self.replicas.usages) > 1:
            slot.rests_until = now() + self.outcomes.failed(slot.device, error)
        return 0

    cdef int notice_sticky_error(self, Slot slot) except -1:
        if self.sticky is None and slot.device is not None:
            if (error := sticky_error(gpu_context(slot.device))) is not None:
                health.set_aside(slot.device, error, for_good=True)
                self.sticky = error
        return 0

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
        """It does not wait if the pool needs this thread, as in a replica or a signal handler.

        Nor does it wait for a stream, which this thread may be the one to read.
        """
        if self.lock._is_owned():  # the collector has run a handler in the middle of a change
            self.is_closed = True
            return False
        with self.lock:
            self.is_closed = True
            wait = wait and not self.needs(this_ident()) and not holds(self.reading)
        self.free_if_idle()
        while wait and not self.unfinished.acquire(timeout=0.1):
            wait = not (self.streams and self.streams.are_idle())
        if wait:
            self.unfinished.release()
            for worker in self.workers:
                worker.join()
        return wait

    cdef int free_if_idle(self) except -1:
        cdef Slot slot
        cdef size_t me = this_ident()
        with self.lock:
            if self.batcher.waiting() or self.preprocessor.users:
                return 0
            if self.replicas.busy or self.threads or self.backend is None:
                return 0
            backend, replicas = self.backend, [slot.replica for slot in self.slots]
            self.backend = self.run = self.reading = None
            self.threads.append(me)
            self.retire_workers()
            for slot in self.slots:
                slot.replica = slot.access = None
        try:
            backend.stop()
            if self.sticky is None:  # or its GPU can free nothing
                backend.free(replicas)
        finally:
            self.threads.remove(me)
            self.unfinished.release()
        return 0

    cdef int retire_workers(self) except -1:
        for slot in [*self.slots, self.preprocessor]:
            (<Slot>slot).worker = None
        self.timer = None
        for worker in self.workers:
            (<Worker>worker).retire()
        return 0

    def stop_for_exit(self):
        """A thread that is inside a library when Python ends may abort the process."""
        if self.submitted:
            self.close(True)
        with self.lock:
            backend, workers, self.has_own_threads = self.backend, self.workers[:], False
            self.retire_workers()
        deadline = now() + EXIT_PATIENCE
        for worker in workers:
            worker.join(max(deadline - now(), 0))
        if backend is not None:
            backend.stop()

    def stats(self):
        usages = self.replicas.usages.copy()
        return self.meter.totals() | {
            "waiting": self.batcher.waiting(),
            "devices": {gpu: (<Usage>usages[gpu]).calls for gpu in usages if gpu is not None},
        }


cdef bint has_started(Request request) except -1:
    """False if its future was cancelled just as it left the queue."""
    if request.siblings and request.error is None:
        request.siblings.clear()
    return request.future is None or request.future._start()


cdef bint is_main_thread() except -1:
    return threading.current_thread() is threading.main_thread()


def start_all_afresh():
    for scheduler in schedulers:
        scheduler.start_afresh()


def stop_all_for_exit():
    for scheduler in list(schedulers):
        scheduler.stop_for_exit()


os.register_at_fork(after_in_child=start_all_afresh)
atexit.register(stop_all_for_exit)
