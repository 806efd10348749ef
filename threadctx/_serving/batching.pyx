"""Forms batches: which waiting calls run next, and when they wait for more. See DESIGN.md."""

cimport cython

from threadctx._serving.replicas cimport Slot
from threadctx._serving.requests cimport Request

from time import monotonic

cdef double MIN_PATIENCE = 0.005, MAX_PATIENCE = 0.05  # seconds for which a batch may wait to grow


@cython.final
cdef class Batcher:
    def __init__(self, Queue queue, Replicas replicas, max_batch_size, max_waiting):
        self.queue, self.replicas, self.patience = queue, replicas, MIN_PATIENCE
        self.max_batch_size, self.max_waiting, self.batches_per_gpu = max_batch_size, max_waiting, 2

    cdef void note_duration(self, double seconds) noexcept:
        self.patience = max(MIN_PATIENCE, min(2 * seconds, MAX_PATIENCE))

    cdef bint should_grow(self, key, Py_ssize_t count) except -1:
        """Whether `count` calls with this key should wait for more, though a replica is free."""
        cdef Py_ssize_t slots = len(self.replicas.slots), gpus = len(self.replicas.usages), wanted
        if key is None or self.load <= slots or self.queue.size >= self.max_waiting:
            return False
        wanted = min(self.load // min(self.batches_per_gpu * gpus, slots), self.max_batch_size)
        if self.returning and self.queue.size < wanted:
            return True  # they may call again at once, and a batch would wait for the GIL anyway
        if count < wanted and self.replicas.busy >= gpus:
            for slot in self.replicas.slots:
                if (<Slot>slot).key == key:
                    return True
        return False

    cdef object next_group(self):
        """The first that should run now, or None."""
        cdef Request oldest
        for group, members in self.queue.groups.items():
            oldest = next(iter(members))
            if group is oldest or not self.should_grow(oldest.call.key, len(members)):
                return group
            if monotonic() - oldest.arrived >= self.patience:
                return group
        return None

    cdef list take(self, group):
        """What is left of the group goes to the back, so that no shape starves."""
        cdef Request request
        cdef Py_ssize_t rows = 0
        cdef list batch = []
        self.queue.groups.move_to_end(group)
        for request in self.queue.groups[group]:
            if batch and rows + request.rows > self.max_batch_size:
                break
            rows += request.rows
            batch.append(request)
        for request in batch:
            self.queue.remove(request)
        return batch
