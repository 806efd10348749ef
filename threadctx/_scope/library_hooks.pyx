"""The ways in which a scope keeps a library in step. Adapters choose and configure them.

They are compiled so that they cost little, and so that no signal handler can run between
a library's call and our record of it.
"""

cimport cython

cdef extern from "thread_exit.h":
    int tc_interpreter_exiting
    char tc_exit_guarded
    void tc_guard_thread_exit()

cdef object NOTHING_SAVED = object()


cdef void guard_thread_exit() noexcept:
    tc_guard_thread_exit()


cdef void drop_exit_guard(bint interpreter_exiting) noexcept:
    global tc_exit_guarded, tc_interpreter_exiting
    tc_exit_guarded = False
    if interpreter_exiting:
        tc_interpreter_exiting = True


cdef class LibraryHook:
    cdef object enter(self, CUcontext context, CUcontext previous):
        """Runs after the scope's push. What it returns is given to `leave`."""

    cdef bint leave(self, object saved) except -1:
        """Runs before the scope's pop. Returns whether it had to repair something."""
        return False

    cdef LibraryHook keep_choice(self):
        """A hook for a device that the scope's body has chosen in the library's own way, or None.

        A library that chooses by changing the driver's context needs none.
        """


@cython.final
cdef class Exchange(LibraryHook):
    """Once `active()`: `saved = swap(value)` on entry and `restore(saved)` on leaving."""

    cdef object active, swap, restore, value
    cdef bint seen_active

    def __init__(self, active, swap, restore, value):
        self.active, self.swap, self.restore, self.value = active, swap, restore, value

    cdef object enter(self, CUcontext context, CUcontext previous):
        if not self.seen_active:
            if not self.active():
                return NOTHING_SAVED
            self.seen_active = True
        return self.swap(self.value)

    cdef bint leave(self, object saved) except -1:
        if saved is not NOTHING_SAVED:
            self.restore(saved)
        return False


@cython.final
cdef class Flags(LibraryHook):
    """For a library that remembers, in a list for each thread, on which GPUs it has a context.

    `find()` gives this thread's list, which is then kept in the thread-local `local`.
    """

    cdef object local, find
    cdef Py_ssize_t device

    def __init__(self, local, find, Py_ssize_t device):
        self.local, self.find, self.device = local, find, device

    cdef object enter(self, CUcontext context, CUcontext previous):
        cdef list flags
        try:
            flags = self.local.flags
        except AttributeError:
            flags = self.local.flags = self.find()
        if self.device < len(flags):
            flags[self.device] = True
        return flags if previous == NULL else None

    cdef bint leave(self, object saved) except -1:
        if saved is not None:
            for device in range(len(<list>saved)):
                (<list>saved)[device] = False
        return False


@cython.final
cdef class WithBlock(LibraryHook):
    """Enters the context manager that `make()` gives. `blame(verb, error)` rewords errors."""

    cdef object make, blame, own_choice

    def __init__(self, make, blame, own_choice=None):
        self.make, self.blame, self.own_choice = make, blame, own_choice

    cdef LibraryHook keep_choice(self):
        try:
            make = None if self.own_choice is None else self.own_choice()
        except Exception as error:
            raise self.blame("pausing", error) from error
        return None if make is None else WithBlock(make, self.blame)

    cdef object enter(self, CUcontext context, CUcontext previous):
        try:
            manager = self.make()
            if not hasattr(manager, "__exit__"):
                raise TypeError(f"scope() must return a context manager, not {manager!r}")
            manager.__enter__()
        except Exception as error:
            raise self.blame("entering", error) from error
        return manager

    cdef bint leave(self, object saved) except -1:
        try:
            saved.__exit__(None, None, None)
        except Exception as error:
            raise self.blame("leaving", error) from error
        return False
