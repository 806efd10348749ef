from cpython.ref cimport PyObject

cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030C0000
    #define tc_dict_version(dict) (((PyDictObject *)(dict))->ma_version_tag)
    #else
    #define tc_dict_version(dict) 0
    #endif
    """
    unsigned long long tc_dict_version(PyObject *)

cdef dict modules
cdef unsigned long long changes

cpdef tuple imported_libraries()


cdef inline unsigned long long version() noexcept:
    """Grows whenever sys.modules, or the list of watched names, changes. Never 0."""
    return changes + tc_dict_version(<PyObject *>modules)
