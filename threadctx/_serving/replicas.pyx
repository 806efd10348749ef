"""Which of a pool's replicas are in use, and which one to give out next."""

cimport cython

from threadctx._serving.waking cimport now

from threadctx._gpus.health import failures
from threadctx._gpus.loads import by_load


@cython.final
cdef class Usage:
    """One pool's use of one GPU."""


@cython.final
cdef class Slot(Resource):
    """A replica, and the lock of it together with what it reads."""

    def __init__(self, replica, device, AccessSet reading):
        reads = () if reading is None else reading.reads.objects
        self.replica, self.device = replica, device
        self.access = AccessSet(reads, for_pool=True, exclusive=True)


@cython.final
cdef class Replicas:
    def __init__(self):
        self.slots, self.usages = [], {}

    def add(self, Slot slot):
        self.slots.append(slot)
        slot.usage = self.usages.setdefault(slot.device, Usage())
        slot.usage.device = slot.device
        slot.usage.replicas += 1

    cdef list ranked_gpus(self):
        """The least busy first, and of those the one longest unused. None that is set aside."""
        cdef Usage usage
        cdef Slot slot
        cdef double time = now()
        shares, loads, last_used = {}, {}, {}
        for usage in self.usages.values():
            loads[usage], last_used[usage] = usage.load, usage.last_used
            if (failure := failures.get(usage.device)) is None or failure.retry_at <= time:
                shares[usage] = usage.replicas
        for slot in self.slots:
            loads[slot.usage] += slot.rests_until > time
        return by_load(shares or dict.fromkeys(loads, 1), loads, last_used)

    cdef Slot first_free(self):
        cdef Slot slot
        for usage in self.ranked_gpus() if len(self.usages) > 1 else (None,):
            for slot in self.slots:
                if not slot.users and (
                        usage is None or slot.usage is usage and slot.rests_until <= now()):
                    return slot
        return None

    cdef Slot least_used(self, size_t thread):
        """For a call that cannot wait in the queue: any that `thread` is not using itself."""
        cdef Slot slot, best = self.first_free()
        for slot in self.slots if best is None else ():
            if slot.holder != thread and (best is None or wait_on(slot) < wait_on(best)):
                best = slot
        return best

    cdef void enter(self, Slot slot) noexcept:
        self.uses += 1
        self.busy += not slot.users
        slot.users += 1
        slot.usage.load += 1
        slot.usage.last_used = self.uses

    cdef void leave(self, Slot slot) noexcept:
        slot.users -= 1
        self.busy -= not slot.users
        slot.usage.load -= 1


cdef inline Py_ssize_t wait_on(Slot slot) noexcept:
    """An assignee that is waiting for an update holds nothing, and so counts for less."""
    return slot.users + (slot.holder != 0)
