"""Gives each call a replica, and makes batches of those that have to wait. See DESIGN.md.

It is compiled so that no signal handler can come between taking a replica and giving it back.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

from threadctx._serving.access cimport AccessSet, holds
from threadctx._serving.waking cimport Signal, become_worker, post_in_turn

import atexit
import contextvars
import os
import threading
import weakref
from collections import deque

from threadctx._core import entries, errors
from threadctx._serving.batches import ROWS_INTERACT, Batches, Failed

cdef object everyone = weakref.WeakSet()


@cython.final
cdef class Gpu:
    cdef object device
    cdef Py_ssize_t replicas, busy
    cdef unsigned long long last_used, calls


@cython.final
cdef class Slot:
    cdef public object replica
    cdef Gpu gpu
    cdef object key, thread  # of what it is running; `thread` is None while it is free
    cdef bint is_wanted


@cython.final
cdef class Request:
    """A call that waits. It is answered through `signal`, `future`, or `notify` on an event loop."""

    cdef object call, key, outcome, future, schedule, notify
    cdef Signal signal
    cdef Py_ssize_t rows
    cdef bint is_waiting, blocks_caller, wakes_in_turn
    cdef readonly bint is_done

    def result(self):
        if not self.is_done:
            self.signal.wait()
        outcome, self.outcome = self.outcome, None
        if type(outcome) is not Failed:
            return outcome
        try:
            raise outcome.error
        finally:
            outcome = None


@cython.final
cdef class Worker:
    cdef Signal wake
    cdef Slot slot
    cdef list batch


@cython.final
cdef class Dispatcher:
    cdef object back_end, run, batches, lock, changed, finished
    cdef AccessSet reading
    cdef readonly list slots
    cdef readonly bint is_closed
    cdef list gpus, idle_workers
    cdef set worker_threads
    cdef dict lines  # a key -> its waiting requests; the line to be served next comes first
    cdef Py_ssize_t most_rows, most_waiting, shares, waiting, load, promised, busy
    cdef unsigned long long uses, calls, batch_count
    cdef Py_ssize_t returning  # callers who are being woken in turn, and have not yet left
    cdef unsigned long main_thread
    cdef object __weakref__

    def __init__(self, back_end, most_rows, most_waiting):
        self.back_end, self.run, self.batches = back_end, back_end.run, Batches(back_end)
        self.most_rows, self.reading = most_rows or 1, back_end.reading
        self.most_waiting = -1 if most_waiting is None else most_waiting
        self.slots, self.gpus, self.shares = [], [], back_end.shares
        self.start_afresh()
        everyone.add(self)

    def start_afresh(self):
        """Also in a forked child, which has none of the other threads."""
        cdef Slot slot
        self.lock, self.finished = threading.RLock(), threading.Event()
        self.changed = threading.Condition(self.lock)
        self.lines, self.idle_workers, self.worker_threads = {}, [], set()
        self.waiting = self.load = self.promised = self.busy = self.returning = 0
        self.main_thread = threading.main_thread().ident
        for slot in self.slots:
            slot.thread, slot.key, slot.is_wanted, slot.gpu.busy = None, None, False, 0

    def add(self, replica):
        cdef Slot slot = Slot.__new__(Slot)
        cdef Gpu gpu
        slot.replica, device = replica, self.back_end.device_of(replica)
        with self.lock:
            self.check_open()
            for gpu in self.gpus:
                if gpu.device == device:
                    break
            else:
                gpu = Gpu.__new__(Gpu)
                gpu.device = device
                self.gpus.append(gpu)
            slot.gpu = gpu
            gpu.replicas += 1
            self.slots.append(slot)
            self.start_batches()

    cdef int check_open(self) except -1:
        if self.is_closed:
            raise errors.ThreadCtxError(errors.POOL_IS_CLOSED)
        return 0

    cdef bint is_held_here(self) except -1:
        """Call it with the lock, under which closing drops `reading`."""
        return self.reading is not None and holds(self.reading)

    def call(self, call):
        """Runs it on this thread if a replica is free, and otherwise waits for a worker to."""
        cdef Request request = None
        cdef Slot slot = None
        key, replica = call.key, None
        with self.lock:
            self.check_open()
            if self.is_held_here():  # whoever has the replicas may be waiting for this thread
                self.calls, self.batch_count = self.calls + 1, self.batch_count + 1
            elif (slot := self.slot_for_caller(key)) is not None:
                replica = slot.replica
                self.count(slot, 1)
            else:
                self.refuse_own_call()
                request = Request.__new__(Request)
                request.call, request.signal, request.blocks_caller = call, Signal(), True
                self.enqueue(request, True)
                # Only a thread that nothing can interrupt may be relied on to wake another.
                request.wakes_in_turn = (
                    request.signal.green is None
                    and <unsigned long>PyThread_get_thread_ident() != self.main_thread)
            self.load += 1
        try:
            if request is None:
                return self.run(replica, (call,))[0]
            if request.wakes_in_turn:
                request.signal.wait_in_turn()
            return request.result()
        finally:
            with self.lock:
                self.load -= 1
                if slot is not None:
                    self.give_back(slot)
                    self.start_batches()
                elif request is None:
                    pass
                elif request.wakes_in_turn:
                    self.returning -= 1
                    if not self.returning:
                        self.start_batches()
                else:
                    self.leave_line(request)
            if self.is_closed:
                self.finish_if_idle()

    def call_lazily(self, function, prepare, tuple args, dict kwargs):
        """As `call(prepare(args, kwargs))`, but with no crowd it just calls `function`."""
        cdef Slot slot = None
        with self.lock:
            if self.load < len(self.slots) and not self.lines and not self.is_closed:
                slot = self.take_slot(None, threading.get_ident())
            self.load += slot is not None
        if slot is None:
            return self.call(prepare(args, kwargs))
        try:
            return function(*args, **kwargs)
        finally:
            with self.lock:
                self.load -= 1
                self.give_back(slot)
                self.start_batches()
            if self.is_closed:
                self.finish_if_idle()

    cdef Slot slot_for_caller(self, key):
        if self.lines or self.most_rows > 1 and self.has_enough_of(key, 1):
            return None
        return self.take_slot(key, threading.get_ident())

    cdef int refuse_own_call(self) except -1:
        me = threading.get_ident()
        for slot in self.slots:
            if (<Slot>slot).thread == me:
                raise errors.ThreadCtxError(
                    "A replica has called its own pool while no other is free, which could wait "
                    "for ever. Call the model directly there."
                )
        return 0

    def submit(self, call, future=None, schedule=None, notify=None, bint is_limited=True):
        """A worker runs it, and then resolves `future`, or has a loop's `schedule` call `notify`."""
        cdef Request request = Request.__new__(Request)
        request.call, request.future, request.schedule, request.notify = call, future, schedule, notify
        request.signal = Signal() if notify is None and future is None else None
        with self.lock:
            self.check_open()
            if self.is_held_here():
                run_apart = contextvars.copy_context().run
                threading.Thread(target=run_apart, args=(self.serve_apart, request)).start()
            else:
                self.enqueue(request, is_limited)
            self.load, self.promised = self.load + 1, self.promised + 1
        return request

    def serve_apart(self, Request request):
        """For a call from inside `updating()`."""
        with self.lock:
            self.calls, self.batch_count = self.calls + 1, self.batch_count + 1
        if has_started(request):
            request.outcome = self.batches.run(None, [request.call])[0]
            wake([request])
            resolve(request)
        self.settle(1)

    def withdraw(self, Request request, *unused):
        """Drops a submitted call, unless it has started."""
        with self.lock:
            if not self.leave_line(request):
                return
        if request.future is not None:
            request.future.set_running_or_notify_cancel()
        self.settle(1)

    cdef int enqueue(self, Request request, bint is_limited) except -1:
        """The request must be complete, since a worker may serve it before this returns."""
        request.key, request.rows, request.is_waiting = request.call.key, request.call.rows, True
        if request.key is None or self.most_rows == 1:
            request.key = request
        elif self.batches.refused_at is not None and self.batches.is_refused():
            self.batches.reasons[ROWS_INTERACT] += 1
            request.key = request
        line = self.lines.get(request.key)
        if line is None:
            line = self.lines[request.key] = deque()
        line.append(request)
        self.waiting += 1
        try:
            self.start_batches()
            if is_limited and request.is_waiting and 0 <= self.most_waiting < self.waiting:
                raise errors.PoolFullError(
                    f"The pool has {self.most_waiting} calls waiting, which is its max_waiting. "
                    "Try again later, or raise that."
                )
        except BaseException:
            self.leave_line(request)
            raise
        return 0

    cdef bint leave_line(self, Request request) except -1:
        if not request.is_waiting:
            return False
        line = self.lines[request.key]
        line.remove(request)
        if not line:
            del self.lines[request.key]
        request.is_waiting, request.key, request.call = False, None, None
        self.waiting -= 1
        return True

    cdef bint has_enough_of(self, key, Py_ssize_t waiting) except -1:
        """Whether these calls should wait to make a larger batch, though a replica may be free."""
        cdef Py_ssize_t share
        if self.load <= len(self.slots) or key is None:
            return False
        share = min(self.load // min(self.shares * len(self.gpus), len(self.slots) or 1), self.most_rows)
        if self.returning and self.waiting < share:
            return True  # they may call again at once, and a batch would wait for the GIL anyway
        if waiting < share and self.busy >= len(self.gpus):
            for slot in self.slots:
                if (<Slot>slot).key is not None and (<Slot>slot).key == key:
                    return True
        return False

    cdef Slot take_slot(self, key, thread):
        """The first free one on the least busy GPU, or of those the one longest unused."""
        cdef Slot best = None, slot
        for slot in self.slots:
            if slot.thread is None and not slot.is_wanted:
                if best is None or slot.gpu is not best.gpu and is_better(slot.gpu, best.gpu):
                    best = slot
        if best is not None:
            self.uses += 1
            best.key, best.thread, best.gpu.last_used = key, thread, self.uses
            best.gpu.busy, self.busy = best.gpu.busy + 1, self.busy + 1
        return best

    cdef int give_back(self, Slot slot) except -1:
        slot.key = slot.thread = None
        slot.gpu.busy, self.busy = slot.gpu.busy - 1, self.busy - 1
        if slot.is_wanted:
            self.changed.notify_all()
        return 0

    cdef void count(self, Slot slot, Py_ssize_t calls) noexcept:
        self.calls, self.batch_count = self.calls + calls, self.batch_count + 1
        slot.gpu.calls += calls

    cdef object next_key(self):
        if self.lines and self.busy < len(self.slots):
            for key, line in self.lines.items():
                if not self.has_enough_of(key, len(line)):
                    return key
        return None

    cdef bint give_batch(self, Worker worker) except -1:
        cdef Request request
        cdef Py_ssize_t rows = 0
        if (key := self.next_key()) is None:
            return False
        worker.slot = self.take_slot(key, worker)
        if worker.slot is None:
            return False
        line, worker.batch = self.lines.pop(key), []
        while line and (not rows or rows + (<Request>line[0]).rows <= self.most_rows):
            request = line.popleft()
            request.is_waiting, request.key, rows = False, None, rows + request.rows
            worker.batch.append(request)
        if line:
            self.lines[key] = line  # at the back, so that no shape starves
        self.waiting -= len(worker.batch)
        return True

    cdef int start_batches(self) except -1:
        cdef Worker worker
        while self.next_key() is not None:
            if not self.idle_workers:
                worker = Worker.__new__(Worker)
                worker.wake = Signal()
                threading.Thread(None, self.work, "threadctx pool", [worker], daemon=True).start()
                self.idle_workers.append(worker)
            if not self.give_batch(self.idle_workers[-1]):
                break
            (<Worker>self.idle_workers.pop()).wake.post()
        return 0

    def work(self, Worker worker):
        entries.unbind_thread()  # it may have inherited a GPU, or an update
        contextvars.Context().run(self.work_afresh, worker)

    def work_afresh(self, Worker worker):
        me = threading.get_ident()
        self.worker_threads.add(me)
        become_worker()
        try:
            while worker.wake.wait() == 0 and worker.batch is not None:
                while worker.batch is not None:
                    worker.slot.thread = me
                    self.serve(worker)
                    with self.lock:
                        if worker.batch is None and not self.give_batch(worker):
                            if self.is_closed or len(self.idle_workers) > len(self.slots):
                                return
                            self.idle_workers.append(worker)
                            break
        finally:
            self.worker_threads.discard(me)

    cdef int serve(self, Worker worker) except -1:
        cdef Slot slot = worker.slot
        cdef Request request
        cdef Py_ssize_t promised = 0
        cdef bint has_futures = False
        for request in worker.batch:
            promised += not request.blocks_caller
            has_futures |= request.future is not None
        batch = [request for request in worker.batch if has_started(request)]
        outcomes = self.batches.run(slot.replica, [(<Request>each).call for each in batch])
        self.shares = self.back_end.shares
        for request, outcome in zip(batch, outcomes):
            request.outcome = outcome
        outcomes = outcome = None
        self.wake_callers(slot, batch)
        with self.lock:
            self.give_back(slot)
            worker.slot = worker.batch = None
            if not has_futures:  # whose callbacks may take long, or call the pool
                self.give_batch(worker)
            self.start_batches()
        for request in batch:
            resolve(request)
        return self.settle(promised)

    cdef int wake_callers(self, Slot slot, list batch) except -1:
        cdef Request request
        cdef list in_turn = [], others = []
        with self.lock:
            if batch:
                self.count(slot, len(batch))
            for request in batch:
                if request.wakes_in_turn:
                    request.is_done, request.call = True, None
                    in_turn.append(request.signal)
                else:
                    others.append(request)
            self.returning += len(in_turn)
        post_in_turn(in_turn)
        return wake(others)

    cdef int settle(self, Py_ssize_t promised) except -1:
        if promised:
            with self.lock:
                self.load, self.promised = self.load - promised, self.promised - promised
        return self.finish_if_idle() if self.is_closed else 0

    def with_slot(self, Slot slot, function, *args):
        """Calls `function(replica, ...)` when that replica is free, ahead of the queue."""
        with self.lock:
            while slot.is_wanted:
                self.changed.wait()
            self.check_open()
            slot.is_wanted, self.load = True, self.load + 1
        try:
            with self.lock:
                if slot.thread == threading.get_ident():
                    self.refuse_own_call()
                while slot.thread is not None:
                    self.changed.wait()
            return function(slot.replica, *args)
        finally:
            with self.lock:
                slot.is_wanted, self.load = False, self.load - 1
                self.changed.notify_all()
                self.start_batches()
            if self.is_closed:
                self.finish_if_idle()

    def swap(self, list replicas):
        """Gives each slot the new replica at its position, and leaves the old ones in the list."""
        cdef Slot slot
        with self.lock:
            self.check_open()
            for at, slot in enumerate(self.slots):
                slot.replica, replicas[at] = replicas[at], slot.replica

    def close(self, bint wait):
        me = threading.get_ident()
        with self.lock:
            self.is_closed = True
            is_inside = me in self.worker_threads or self.is_held_here()
            for slot in self.slots:
                is_inside |= (<Slot>slot).thread == me
        self.finish_if_idle()
        if wait and not is_inside:
            self.finished.wait()

    cdef int finish_if_idle(self) except -1:
        with self.lock:
            if self.load or self.busy or self.back_end is None:
                return 0
            back_end, replicas = self.back_end, [(<Slot>slot).replica for slot in self.slots]
            for slot in self.slots:
                (<Slot>slot).replica = None
            self.back_end = self.run = self.reading = None
            while self.idle_workers:
                (<Worker>self.idle_workers.pop()).wake.post()
        try:
            back_end.free(replicas)
        finally:
            self.finished.set()
        return 0

    def stats(self):
        cdef Gpu gpu
        return {
            "calls": self.calls,
            "batches": self.batch_count,
            "waiting": self.waiting,
            "devices": {gpu.device: gpu.calls for gpu in self.gpus if gpu.device is not None},
            "not_batched_because": dict(self.batches.reasons),
        }

    def finish_promises(self):
        if self.promised:
            self.close(True)


cdef inline bint is_better(Gpu one, Gpu other) noexcept:
    if one.busy * other.replicas != other.busy * one.replicas:
        return one.busy * other.replicas < other.busy * one.replicas
    return one.last_used < other.last_used


cdef bint has_started(Request request) except -1:
    return request.future is None or request.future.set_running_or_notify_cancel()


cdef int wake(list requests) except -1:
    """Each event loop is woken once, since waking it gives up the GIL."""
    cdef Request request
    cdef dict by_loop = {}
    for request in requests:
        request.is_done, request.call = True, None
        if request.signal is not None:
            request.signal.post()
        elif request.notify is not None:
            by_loop.setdefault(request.schedule, []).append(request.notify)
            request.schedule = request.notify = None
    for schedule, notices in by_loop.items():
        try:
            schedule(call_each, notices)
        except RuntimeError:
            pass  # the loop has closed
    return 0


def call_each(list functions):
    for function in functions:
        function()


cdef int resolve(Request request) except -1:
    if (future := request.future) is not None:  # or its caller may be freeing the outcome
        outcome, request.outcome, request.future = request.outcome, None, None
        if type(outcome) is Failed:
            future.set_exception(outcome.error)
        else:
            future.set_result(outcome)
    return 0


def start_all_afresh():
    for dispatcher in everyone:
        dispatcher.start_afresh()


def finish_all_promises():
    for dispatcher in list(everyone):
        dispatcher.finish_promises()


os.register_at_fork(after_in_child=start_all_afresh)
atexit.register(finish_all_promises)
