"""Forms batches: which waiting calls run next, and when they wait for more. See DESIGN.md."""

cimport cython
from libc.math cimport INFINITY

from threadctx._serving.waking cimport now

cdef double MIN_PATIENCE = 0.005, MAX_PATIENCE = 0.05  # seconds for which a batch may wait to grow
cdef Py_ssize_t MAX_PASSES = 4  # of single calls' batches, before the bulk has a turn
cdef Py_ssize_t MAX_STRETCH = 4  # how many times its own bucket a call may be padded to


@cython.final
cdef class Batcher:
    """`raw_queue` has the calls that are yet to be preprocessed."""

    def __init__(self, Replicas replicas, max_batch_size, max_waiting, timeout):
        self.queue, self.raw_queue, self.replicas = Queue(timeout), Queue(timeout), replicas
        self.preprocessor = Slot(None, None, None)
        self.max_batch_size, self.max_waiting = max_batch_size, max_waiting
        self.patience, self.batches_per_gpu = MIN_PATIENCE, 2
        self.quickest = self.per_position = INFINITY

    cdef Queue queue_for(self, Call call):
        return self.raw_queue if call.is_raw else self.queue

    cdef Py_ssize_t waiting(self) noexcept:
        return self.queue.size + self.raw_queue.size

    cdef list everything(self):
        return self.raw_queue.everything() + self.queue.everything()

    cdef int note_duration(self, list batch, double seconds) except -1:
        """Notes a successful batch's time. It keeps the least, since waits only add to it."""
        cdef Py_ssize_t bucket = (<Request>batch[0]).call.bucket
        self.patience = max(MIN_PATIENCE, min(2 * seconds, MAX_PATIENCE))
        if bucket:
            self.quickest = min(self.quickest, seconds)
            self.per_position = min(self.per_position, seconds / (rows_in(batch) * bucket))
        return 0

    cdef bint should_grow(self, Call call, Py_ssize_t count, bint is_bulk) except -1:
        """Whether `count` calls like this one should wait for more, though a replica is free."""
        cdef Py_ssize_t slots = len(self.replicas.slots), gpus = len(self.replicas.usages)
        cdef Py_ssize_t wanted = (call.max_rows or self.max_batch_size) // call.rows
        cdef Queue queue = self.queue_for(call)
        if call.key is None or queue.limited >= self.max_waiting:
            return False
        if is_bulk and count < wanted and not call.is_raw and self.has_room(self.raw_queue, True):
            if self.raw_queue.bulk >= 2 * self.max_batch_size:
                return True  # more are on their way, and the preprocessor has work meanwhile
        if not is_bulk:
            if self.load <= slots:
                return False
            wanted = min(self.load // min(self.batches_per_gpu * gpus, slots), wanted)
            # They may call again at once, and a batch would wait for the GIL anyway.
            if self.returning and queue.size - queue.bulk < wanted and (
                    call.is_raw or call.family is None):
                return True
        if count < wanted and self.replicas.busy >= gpus:
            for slot in self.replicas.slots:
                if (<Slot>slot).key == call.key and (<Slot>slot).is_bulk == is_bulk:
                    return True
        return False

    cdef bint has_room(self, Queue queue, bint is_bulk) noexcept:
        """Preprocessing stays a few batches ahead, and the bulk may have to leave replicas free."""
        cdef Py_ssize_t running = 0
        if queue is self.raw_queue:
            running = self.queue.size if is_bulk else self.queue.size - self.queue.bulk
            return running < len(self.replicas.slots) * self.max_batch_size
        if not is_bulk or not self.bulk_per_gpu:
            return True
        for slot in self.replicas.slots:
            running += (<Slot>slot).is_bulk
        return running < self.bulk_per_gpu * len(self.replicas.usages)

    cdef Request next_in(self, Queue queue):
        """The oldest request of the group that should run now, or None."""
        cdef Request first
        cdef bint is_bulk = queue.passed_over >= MAX_PASSES
        for _ in range(2):
            groups = queue.bulk_groups if is_bulk else queue.groups
            for members in groups.values() if groups and self.has_room(queue, is_bulk) else ():
                first, count = next(iter(members)), len(members)
                if is_bulk:  # a folded request counts for all its items
                    count += (<Request>next(reversed(members))).count - 1
                if first.key is None or not self.should_grow(first.call, count, is_bulk):
                    return first
                if now() >= (first.queued + MAX_PASSES * self.patience if is_bulk
                             else first.arrived + self.patience):
                    return first
            is_bulk = not is_bulk
        return None

    cdef list take(self, Queue queue, Request first):
        """What is left of the group goes to the back, so that no shape starves."""
        cdef Request request
        cdef Py_ssize_t rows = 0, most = first.call.max_rows or self.max_batch_size
        cdef list batch = []
        groups, members = queue.bulk_groups if first.is_bulk else queue.groups, first.members
        groups.move_to_end(first.group)
        queue.passed_over = 0 if first.is_bulk or not queue.bulk else queue.passed_over + 1
        while members:
            request = next(iter(members))
            if batch and rows + request.call.rows > most:
                return batch
            if request.folded is not None:
                queue.unfold(request)
            queue.remove(request)
            batch.append(request)
            rows += request.call.rows
        return batch if first.call.family is None else self.add_other_lengths(groups, batch, rows)

    cdef list add_other_lengths(self, groups, list batch, Py_ssize_t rows):
        """Adds groups, the nearest length first, if padding them is quicker than another launch.

        The longest lead the batch, so the first call of any part of it sets that part's length.
        """
        cdef Call call, longest = (<Request>batch[0]).call
        cdef Py_ssize_t least = longest.bucket, more, padding
        cdef list others = []
        for members in groups.values():
            call = (<Request>next(iter(members))).call
            if call.family is longest.family and rows + len(members) <= call.max_rows:
                others.append((abs(call.bucket - least), len(others), list(members)))
        for _, _, members in sorted(others):
            call, more = (<Request>members[0]).call, rows_in(members)
            is_longer = call.bucket > longest.bucket
            padding = (rows if is_longer else more) * abs(call.bucket - longest.bucket)
            if (rows + more > min(call.max_rows, longest.max_rows)
                    or max(call.bucket, longest.bucket) > MAX_STRETCH * min(call.bucket, least)
                    or padding * self.per_position >= self.quickest):
                continue
            for request in members:
                self.queue.remove(request)
            batch = members + batch if is_longer else batch + members
            rows, least, longest = rows + more, min(call.bucket, least), (<Request>batch[0]).call
        return batch


cdef Py_ssize_t rows_in(list requests) except -1:
    cdef Request request
    cdef Py_ssize_t rows = 0
    for request in requests:
        rows += request.call.rows
    return rows
