"""Takes arguments and results apart into tensors and the rest, and puts them together again."""

cimport cython
from cpython.object cimport Py_TPFLAGS_HEAPTYPE

import enum
import types
from collections import OrderedDict
from collections.abc import Mapping

import torch

cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter, strided = torch.strided
cdef frozenset CONSTANTS = frozenset((
    type(None), type(...), bool, int, str, bytes, torch.dtype, torch.device, torch.Size,
))
cdef tuple NAMES = (enum.Enum, type, types.FunctionType, types.BuiltinFunctionType)
cdef object NAMED_TUPLE = object()
cdef enum:
    DEEPEST = 32


@cython.final
cdef class Kept:
    """Something that is passed on as it is."""

    cdef object value


@cython.final
cdef class Tree:
    """`spec` is hashable, and has a tensor's position among the `leaves` in place of that tensor.

    `oddity` names the first thing that could not be taken apart. Only a result's objects are
    entered, since a model may change one that it is given.
    """

    def __init__(self, value, bint enters_objects):
        self.leaves, self.enters_objects = [], enters_objects
        self.spec = self.take_apart(value, 0)

    cdef tuple take_each_apart(self, values, int depth):
        return tuple([self.take_apart(value, depth + 1) for value in values])

    cdef object take_apart(self, value, int depth):
        cdef Kept kept
        kind = type(value)
        if kind is Tensor or isinstance(value, Tensor):
            for at in range(len(self.leaves)):
                if self.leaves[at] is value:
                    return at
            if kind is not Tensor and kind is not Parameter:
                self.oddity = kind.__name__
            elif value.layout is not strided or value.is_nested:
                self.oddity = "sparse or nested tensor"
            self.leaves.append(value)
            return len(self.leaves) - 1
        if depth < DEEPEST:
            if kind is tuple or kind is list:
                return kind, self.take_each_apart(value, depth)
            if kind is dict:
                return kind, self.take_each_apart((<dict>value).values(), depth), tuple(value)
            if kind is float:
                return float, value, repr(value)  # which tells 0.0 from -0.0
            if kind in CONSTANTS or isinstance(value, enum.Enum):
                return None, value, kind
            if self.enters_objects and isinstance(value, NAMES):
                return None, value, kind
            if isinstance(value, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields")):
                return NAMED_TUPLE, self.take_each_apart(value, depth), getattr(kind, "_make", kind)
            if isinstance(value, Mapping) and kind.__module__.startswith("transformers.") and (
                    not isinstance(value, dict)):
                return Mapping, self.take_apart(dict(value), depth + 1), kind
            base = plain_base(kind)
            if base is not None and (
                    self.enters_objects or base is not object
                    or hasattr(kind, "__dataclass_fields__")):
                items = {} if base is object else dict(base.items(value))
                return object, self.take_each_apart((items, vars(value)), depth), kind, base
        kept = Kept.__new__(Kept)
        kept.value, self.oddity = value, kind.__name__
        return Kept, kept


cdef bint is_constant(value) except -1:
    return type(value) in CONSTANTS or type(value) is float or isinstance(value, enum.Enum)


cdef object plain_base(kind):
    """`object` or a kind of dict, if all that an instance holds is in that and in its __dict__."""
    if not kind.__dictoffset__ or issubclass(kind, torch.nn.Module):
        return None
    for base in kind.__mro__:
        if base is object or base is dict or base is OrderedDict:
            return base
        if not base.__flags__ & Py_TPFLAGS_HEAPTYPE or vars(base).get("__slots__"):
            return None


cpdef object rebuild(spec, list leaves):
    if type(spec) is int:
        return leaves[<Py_ssize_t>spec]
    kind, parts = (<tuple>spec)[0], (<tuple>spec)[1]
    if kind is None or kind is float:
        return parts
    if kind is Kept:
        return (<Kept>parts).value
    if kind is Mapping:
        return spec[2](rebuild(parts, leaves))
    values = [rebuild(part, leaves) for part in <tuple>parts]
    if kind is list:
        return values
    if kind is tuple:
        return tuple(values)
    if kind is dict:
        return dict(zip(spec[2], values))
    if kind is not object:
        return spec[2](values)
    base = spec[3]
    result = base.__new__(spec[2])
    for name, value in (<dict>values[0]).items():
        base.__setitem__(result, name, value)
    vars(result).update(values[1])
    return result
