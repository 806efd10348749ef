"""Which of a pool's replicas are in use, and which one to give out next."""

cimport cython

from threadctx._gpus.loads import by_load


@cython.final
cdef class Slot(Resource):
    """A replica, and the lock of it together with what it reads."""

    def __init__(self, replica, device, AccessSet reading):
        reads = () if reading is None else reading.reads.objects
        self.replica, self.device = replica, device
        self.access = AccessSet(reads, scratch=[object()], for_pool=True)


@cython.final
cdef class Replicas:
    def __init__(self):
        self.slots, self.shares, self.loads, self.last_used, self.calls = [], {}, {}, {}, {}

    def add(self, Slot slot):
        self.slots.append(slot)
        self.shares[slot.device] = self.shares.get(slot.device, 0) + 1
        self.loads.setdefault(slot.device, 0)
        self.calls.setdefault(slot.device, 0)

    cdef Slot first_free(self):
        """On the least busy GPU, or of those the one longest unused."""
        cdef Slot slot
        is_one = len(self.shares) == 1
        for device in self.shares if is_one else by_load(self.shares, self.loads, self.last_used):
            for slot in self.slots:
                if not slot.users and (is_one or slot.device == device):
                    return slot
        return None

    cdef Slot least_used(self, size_t thread):
        """For a call that cannot wait in the queue: any that `thread` is not using itself."""
        cdef Slot slot, best = self.first_free()
        for slot in self.slots if best is None else ():
            if slot.holder != thread and (best is None or wait_on(slot) < wait_on(best)):
                best = slot
        return best

    cdef int enter(self, Slot slot) except -1:
        self.uses += 1
        self.busy += not slot.users
        slot.users += 1
        self.loads[slot.device] += 1
        self.last_used[slot.device] = self.uses
        return 0

    cdef int leave(self, Slot slot) except -1:
        slot.users -= 1
        self.busy -= not slot.users
        self.loads[slot.device] -= 1
        return 0


cdef inline Py_ssize_t wait_on(Slot slot) noexcept:
    """An assignee that is waiting for an update holds nothing, and so counts for less."""
    return slot.users + (slot.holder != 0)
