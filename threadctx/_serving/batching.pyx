"""Forms batches: which waiting calls run next, and when they wait for more. See DESIGN.md."""

cimport cython

from threadctx._serving.waking cimport now

cdef double MIN_PATIENCE = 0.005, MAX_PATIENCE = 0.05  # seconds for which a batch may wait to grow
cdef Py_ssize_t MAX_PASSES = 4  # of single calls' batches, before the bulk has a turn
cdef Py_ssize_t MAX_STRETCH = 4  # how many times its own bucket a call may be padded to


@cython.final
cdef class Batcher:
    """`raw_queue` has the calls that are yet to be preprocessed."""

    def __init__(self, Replicas replicas, max_batch_size, max_waiting):
        self.queue, self.raw_queue, self.replicas = Queue(), Queue(), replicas
        self.preprocessor = Slot(None, None, None)
        self.max_batch_size, self.max_waiting = max_batch_size, max_waiting
        self.patience, self.batches_per_gpu = MIN_PATIENCE, 2

    cdef void note_duration(self, double seconds) noexcept:
        self.patience = max(MIN_PATIENCE, min(2 * seconds, MAX_PATIENCE))

    cdef bint should_grow(self, Call call, Py_ssize_t count, bint is_bulk) except -1:
        """Whether `count` calls like this one should wait for more, though a replica is free."""
        cdef Py_ssize_t slots = len(self.replicas.slots), gpus = len(self.replicas.usages)
        cdef Py_ssize_t wanted = (call.max_rows or self.max_batch_size) // call.rows
        cdef Queue queue = self.raw_queue if call.is_raw else self.queue
        if call.key is None or queue.limited >= self.max_waiting:
            return False
        if is_bulk and count < wanted and (self.preprocessor.is_bulk or (
                self.raw_queue.bulk and self.has_room(self.raw_queue, True))):
            return not call.is_raw  # more like it are on their way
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
                first = next(iter(members))
                if first.key is None or not self.should_grow(first.call, len(members), is_bulk):
                    return first
                if now() - first.arrived >= self.patience * (MAX_PASSES if is_bulk else 1):
                    return first
            is_bulk = not is_bulk
        return None

    cdef list take(self, Queue queue, Request first):
        """What is left of the group goes to the back, so that no shape starves."""
        cdef Request request
        cdef Py_ssize_t rows = 0
        cdef list batch = []
        (queue.bulk_groups if first.is_bulk else queue.groups).move_to_end(first.group)
        queue.passed_over = 0 if first.is_bulk or not queue.bulk else queue.passed_over + 1
        for request in first.members:
            rows += request.call.rows
            if batch and rows > (first.call.max_rows or self.max_batch_size):
                break
            batch.append(request)
        if first.call.family is not None and not first.is_bulk and self.patience == MIN_PATIENCE:
            batch = self.with_other_lengths(batch, rows)
        for request in batch:
            queue.remove(request)
        return batch

    cdef list with_other_lengths(self, list batch, Py_ssize_t rows):
        """While batches are quick and small, padding costs less than another launch would.

        The longest come first, so that the first call of any part of the batch sets its length.
        """
        cdef Call call, longest = (<Request>batch[0]).call
        cdef Py_ssize_t least = longest.bucket, at
        own = (<Request>batch[0]).members
        for members in self.queue.groups.values():
            call, more = (<Request>next(iter(members))).call, 0
            if call.family is not longest.family or members is own or len(members) > call.max_rows:
                continue
            if max(call.bucket, longest.bucket) > MAX_STRETCH * min(call.bucket, least):
                continue
            for request in members:
                more += (<Request>request).call.rows
            if 2 * (rows + more) <= min(call.max_rows, longest.max_rows):
                rows, least, at = rows + more, min(call.bucket, least), 0
                while at < len(batch) and (<Request>batch[at]).call.bucket > call.bucket:
                    at += 1
                batch[at:at] = members
                longest = (<Request>batch[0]).call
        return batch
