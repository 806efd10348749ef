# cython: boundscheck=False, wraparound=False
"""Notes the contents of many Python objects, and says quickly whether any has changed.

A check borrows its references. Counting them would write to memory that other cores have cached.
With no GIL, another thread could free them, so there it reads a copy of each container.
From 3.12, Python reports writes to dicts, which then need reading only after one.
"""

cimport cython
from cpython.object cimport Py_NE
from cpython.ref cimport PyObject
from libc.stdint cimport uintptr_t
from libc.string cimport memcmp

cdef extern from "Python.h":
    """
    #ifdef Py_GIL_DISABLED
    #define TC_HAS_GIL 0
    #else
    #define TC_HAS_GIL 1
    #endif

    static unsigned long long tc_dict_writes = 1;
    #if PY_VERSION_HEX >= 0x030C0000 && TC_HAS_GIL
    static int tc_count_write(PyDict_WatchEvent event, PyObject *dict, PyObject *k, PyObject *v) {
        tc_dict_writes += event != PyDict_EVENT_DEALLOCATED;
        return 0;
    }
    static int tc_watch(PyObject *dict) {
        static int watcher = -1;
        watcher = watcher < 0 ? PyDict_AddWatcher(tc_count_write) : watcher;
        return (watcher >= 0 && !PyDict_Watch(watcher, dict)) || (PyErr_Clear(), 0);
    }
    #else
    #define tc_watch(dict) 0
    #endif
    """
    const bint TC_HAS_GIL
    unsigned long long tc_dict_writes
    bint tc_watch(object)
    void *Py_TYPE(PyObject *)
    char *PyBytes_AS_STRING(PyObject *)
    Py_ssize_t PyBytes_GET_SIZE(PyObject *)
    PyObject *PyDict_GetItemWithError(PyObject *, PyObject *) except? NULL
    Py_ssize_t PyDict_GET_SIZE(PyObject *)
    bint PyDict_Next(PyObject *, Py_ssize_t *, PyObject **, PyObject **)
    PyObject *PyList_GET_ITEM(PyObject *, Py_ssize_t)
    Py_ssize_t PyList_GET_SIZE(PyObject *)
    void *PyLong_AsVoidPtr(PyObject *)
    bint PyObject_RichCompareBool(PyObject *, PyObject *, int) except -1
    PyObject *PyTuple_GET_ITEM(PyObject *, Py_ssize_t)
    Py_ssize_t PyTuple_GET_SIZE(PyObject *)

cdef object MISSING = object()


cdef inline PyObject *part(PyObject *guards, Py_ssize_t at, Py_ssize_t position) noexcept:
    return PyTuple_GET_ITEM(PyList_GET_ITEM(guards, at), position)


cdef inline bint is_same(PyObject *old, PyObject *new) except -1:
    return old == new or is_equal(<object>old, <object>new)


cdef bint is_equal(old, new) except -1:
    kind = type(old)
    if kind is not type(new):
        return False
    if kind is float:
        return repr(old) == repr(new)
    return (kind is int or kind is str or kind is bytes) and old == new


cdef object read(subject, attribute):
    try:
        return getattr(subject, attribute)
    except (AttributeError, ValueError):
        return MISSING


@cython.final
cdef class Guards:
    """Each guard has a `name`, for saying what has changed. It keeps what it saw alive."""

    cdef list empty, empty_names, dicts, entries, lists, sets, attributes, types, probes, memory
    cdef unsigned long long writes_seen
    cdef bint has_unwatched

    def __cinit__(self):
        self.empty, self.empty_names, self.dicts, self.entries = [], [], [], []
        self.lists, self.types, self.probes, self.memory = [], [], [], []
        self.sets, self.attributes = [], []

    def add_dict(self, str name, subject):
        """Most are empty, such as the dozen for hooks in each PyTorch module."""
        self.has_unwatched |= not tc_watch(subject)
        items = tuple([each for item in dict.items(subject) for each in item])
        if items:
            self.dicts.append((name, subject, items))
        else:
            self.empty.append(subject)
            self.empty_names.append(name)

    def add_entry(self, str name, dict subject, str key):
        self.has_unwatched |= not tc_watch(subject)
        self.entries.append((name, subject, key, subject.get(key, MISSING)))

    def add_list(self, str name, subject):
        self.lists.append((name, subject, tuple(list.__iter__(subject))))

    def add_set(self, str name, subject):
        self.sets.append((name, subject, subject.copy()))

    def add_attribute(self, str name, subject, str attribute):
        """For a slot, or a closure's cell. Returns its value."""
        self.attributes.append((name, subject, attribute, value := read(subject, attribute)))
        return None if value is MISSING else value

    def add_type(self, str name, subject):
        self.types.append((name, subject, type(subject)))

    def add_probe(self, str name, probe):
        """`probe()` must go on giving an equal result."""
        self.probes.append((name, probe, probe()))

    def add_memory(self, str name, uintptr_t address, Py_ssize_t size):
        """It is read last, so other guards can show that it is still there."""
        self.memory.append((name, address, (<char *>address)[:size]))

    cdef object changed_dict(self):
        cdef Py_ssize_t at, item, position
        cdef PyObject *guards = <PyObject *>self.empty
        cdef PyObject *subject
        cdef PyObject *seen
        cdef PyObject *key
        cdef PyObject *value
        for at in range(PyList_GET_SIZE(guards)):
            if PyDict_GET_SIZE(PyList_GET_ITEM(guards, at)):
                return self.empty_names[at]
        guards = <PyObject *>self.dicts
        for at in range(PyList_GET_SIZE(guards)):
            subject, seen, position, item = part(guards, at, 1), part(guards, at, 2), 0, 0
            if not TC_HAS_GIL:
                held = dict(list(dict.items(<object>subject)))
                subject = <PyObject *>held
            if 2 * PyDict_GET_SIZE(subject) != PyTuple_GET_SIZE(seen):
                return self.dicts[at][0]
            while item < PyTuple_GET_SIZE(seen) and PyDict_Next(subject, &position, &key, &value):
                if not (is_same(PyTuple_GET_ITEM(seen, item), key)
                        and is_same(PyTuple_GET_ITEM(seen, item + 1), value)):
                    return f"{self.dicts[at][0]}.{(<tuple>seen)[item]}"
                item += 2
        guards = <PyObject *>self.entries
        for at in range(PyList_GET_SIZE(guards)):
            if TC_HAS_GIL:
                value = PyDict_GetItemWithError(part(guards, at, 1), part(guards, at, 2))
            else:
                held = (<dict>part(guards, at, 1)).get(<object>part(guards, at, 2), MISSING)
                value = <PyObject *>held
            if not is_same(part(guards, at, 3), <PyObject *>MISSING if value == NULL else value):
                return self.entries[at][0]
        return None

    def first_change(self):
        """Its name, or None."""
        cdef unsigned long long writes = tc_dict_writes
        cdef Py_ssize_t at, item
        cdef PyObject *subject
        cdef PyObject *seen
        cdef PyObject *guards = <PyObject *>self.lists
        cdef tuple guard
        if self.has_unwatched or self.writes_seen != writes:
            if (name := self.changed_dict()) is not None:
                return name
            self.writes_seen = writes
        for at in range(PyList_GET_SIZE(guards)):
            subject, seen = part(guards, at, 1), part(guards, at, 2)
            if not TC_HAS_GIL:
                held = list.copy(<object>subject)
                subject = <PyObject *>held
            if PyList_GET_SIZE(subject) != PyTuple_GET_SIZE(seen):
                return self.lists[at][0]
            for item in range(PyTuple_GET_SIZE(seen)):
                if not is_same(PyTuple_GET_ITEM(seen, item), PyList_GET_ITEM(subject, item)):
                    return self.lists[at][0]
        guards = <PyObject *>self.sets
        for at in range(PyList_GET_SIZE(guards)):
            if PyObject_RichCompareBool(part(guards, at, 1), part(guards, at, 2), Py_NE):
                return self.sets[at][0]
        for guard in self.attributes:
            now = read(guard[1], guard[2])
            if not is_same(PyTuple_GET_ITEM(<PyObject *>guard, 3), <PyObject *>now):
                return guard[0]
        guards = <PyObject *>self.types
        for at in range(PyList_GET_SIZE(guards)):
            if Py_TYPE(part(guards, at, 1)) != <void *>part(guards, at, 2):
                return self.types[at][0]
        for guard in self.probes:
            now = guard[1]()
            if now is not guard[2] and now != guard[2]:
                return guard[0]
        guards = <PyObject *>self.memory
        for at in range(PyList_GET_SIZE(guards)):
            seen = part(guards, at, 2)
            address = PyLong_AsVoidPtr(part(guards, at, 1))
            if memcmp(address, PyBytes_AS_STRING(seen), PyBytes_GET_SIZE(seen)):
                return self.memory[at][0]
        return None
