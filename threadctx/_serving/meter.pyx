"""What a pool counts. Its scheduler's lock guards the counts."""

cimport cython


@cython.final
cdef class Histogram:
    """Each bucket's bound is twice the last one's."""

    def __init__(self, first_bound):
        self.first_bound = first_bound

    cdef void add(self, double value) noexcept:
        cdef Py_ssize_t at = 0
        while at < BUCKETS and value > self.first_bound * (1 << at):
            at += 1
        self.counts[at] += 1
        self.count, self.total = self.count + 1, self.total + value

    def read(self):
        """The count under each upper bound, and the sum of all the values."""
        bounds = [self.first_bound * (1 << at) for at in range(BUCKETS)] + [float("inf")]
        return dict(zip(bounds, self.counts)), self.total


@cython.final
cdef class Meter:
    def __init__(self):
        self.sizes, self.waits, self.runs = Histogram(1), Histogram(1e-4), Histogram(1e-4)
        self.reasons = {}

    cdef int note_alone(self, reason) except -1:
        self.reasons[reason] = self.reasons.get(reason, 0) + 1
        return 0

    def totals(self):
        return {
            "calls": int(self.sizes.total),
            "batches": self.sizes.count,
            "errors": self.errors,
            "rejected": self.rejected,
            "queue_seconds": self.waits.total,
            "run_seconds": self.runs.total,
            "not_batched_because": self.reasons.copy(),
        }

    def histograms(self):
        return self.sizes.read(), self.waits.read(), self.runs.read()
