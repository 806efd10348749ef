from threadctx._driver.graphs cimport Graph
from threadctx._driver.streams cimport Stream

ctypedef struct Move:
    char *target
    char *source
    size_t size

cdef class Launcher:
    cdef Graph graph
    cdef Stream after
    cdef readonly long long last_used
    cdef int launch(self, Move *moves, Py_ssize_t before, Py_ssize_t count) except -1
