"""Which libraries are imported, without looking through sys.modules in every scope."""

cimport cython

import sys

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030C0000
    #define tc_count_changes(dict, counter) 0 /* the dict counts them itself */
    #else
    static unsigned long long *tc_counter;

    static int tc_count(PyDict_WatchEvent event, PyObject *dict, PyObject *key, PyObject *value) {
        __atomic_add_fetch(tc_counter, 1, __ATOMIC_RELAXED);
        return 0;
    }

    static int tc_count_changes(PyObject *dict, unsigned long long *counter) {
        tc_counter = counter;
        int watcher = PyDict_AddWatcher(tc_count);
        return watcher < 0 ? -1 : PyDict_Watch(watcher, dict);
    }
    #endif
    """
    int tc_count_changes(dict watched, unsigned long long *counter) except -1

modules, changes = sys.modules, 1
tc_count_changes(modules, &changes)

# Until the adapters are loaded, anything may have been imported. This name always is.
cdef object watched = (("threadctx", None),)
cdef tuple found = ()
cdef unsigned long long found_at = 0


def watch(dict libraries):
    """Each key is a pair that begins with a module's name. Call this again after adding one."""
    global watched, changes
    with cython.critical_section(modules):
        watched = libraries
        changes += 1


cpdef tuple imported_libraries():
    """The watched pairs whose module is in sys.modules: one object, until either changes."""
    global found, found_at
    # A watcher is told before the dict changes, under the dict's lock.
    with cython.critical_section(modules):
        if found_at != version():
            now = version()
            found = tuple([pair for pair in tuple(watched) if modules.get(pair[0]) is not None])
            found_at = now
        return found
