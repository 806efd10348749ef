"""The key of each replayed call of Theano's. In Python it would take a tenth of a quick call."""

cdef enum:
    MAX_KEYED_BYTES = 256


def recording_key(array_type, args, list fed, list hidden, list state):
    """All that a recording depends on, or None if a value is not in a form that one can take.

    That is the layouts of the arrays, and the values of those that the host reads: the arguments
    that are not `fed` to the GPU, and what the `hidden` cells hold.
    """
    cdef list key = [cell[0].shape for cell in state]
    cdef Py_ssize_t at, count = len(fed)
    if len(args) != count:
        return None
    for at in range(count + len(hidden)):
        value, is_fed = (args[at], fed[at]) if at < count else (hidden[at - count][0], False)
        if type(value) is int and not is_fed:
            key.append(value)
        elif type(value) is not array_type or not value.flags.c_contiguous:
            return None
        elif is_fed or value.nbytes <= MAX_KEYED_BYTES:
            key.append((value.dtype, value.shape, is_fed or value.tobytes()))
        else:
            return None
    return tuple(key)


def all_same(list pairs):
    """Whether, in each pair of cells, both hold the same object."""
    for one, other in pairs:
        if (<list>one)[0] is not (<list>other)[0]:
            return False
    return True
