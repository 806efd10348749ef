"""Pickles and copies of a variable or a function have its values between two steps.

A pickler reads an array long after it has asked the array's owner for its state. So the state
names a cell that has a copy, and the pickle is as Theano's own would be.
"""

from __future__ import annotations

import copy
import copyreg
import operator
import sys
import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from threadctx._libraries.theano.graphs import Cell
from threadctx._patching.patches import patch, replace, wrap
from threadctx._pickling import ResultOf
from threadctx._serving.locks import AccessSet, call_with_access


class _Snapshot(list[Any]):
    def __init__(self, real: Cell) -> None:
        super().__init__([None])
        self.real = real  # so that no other cell takes its id

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return list, (), None, iter(self)


class _Snapshots(threading.local):
    """One for each cell, while a pickler holds it, so that what shared a cell still does."""

    def __init__(self) -> None:
        self.by_cell: WeakValueDictionary[int, _Snapshot] = WeakValueDictionary()

    def take(self, cells: list[Cell]) -> list[_Snapshot]:
        taken = [self.by_cell.setdefault(id(cell), _Snapshot(cell)) for cell in cells]
        for snapshot in taken:
            value = snapshot.real[0]
            # An array on a GPU is copied to the host, where there is room.
            reduce: Any = hasattr(value, "context") and copyreg.dispatch_table.get(type(value))
            load, args = reduce(value) if reduce else (None, ())
            snapshot[0] = ResultOf(load, *args) if load else copy.deepcopy(value)
        return taken


_snapshots = _Snapshots()


def reading(cells: list[Cell], read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_with_access(AccessSet(cells), read, *args, **kwargs)


@patch("theano", "pickling and copying", essential=True)
def read_whole_steps() -> None:
    """A variable or a function is read between two steps."""
    from theano.misc import pkl_utils

    container = sys.modules["theano.gof"].Container
    functions = sys.modules["theano.compile.function_module"]
    replace(container, "__getstate__", _state_of_container, is_new=True)
    replace(container, "__copy__", _with_same_cell, is_new=True)
    wrap(container, "__deepcopy__", lambda f, each, memo: reading([each.storage], f, each, memo))
    replace(functions.Function, "__deepcopy__", _deep_copy, is_new=True)
    wrap(pkl_utils.PersistentSharedVariableID, "__call__", _keep_name)
    copyreg.pickle(functions.Function, _reduce_function)


def _state_of_container(container: Any) -> dict[str, Any]:
    cells = [container.storage]
    return {**vars(container), "storage": reading(cells, _snapshots.take, cells)[0]}


def _with_same_cell(container: Any) -> Any:
    duplicate = object.__new__(type(container))
    vars(duplicate).update(vars(container))
    return duplicate


def _reduce_function(function: Any) -> tuple[Any, ...]:
    link, (maker, containers, _, *rest) = _own_reduction(function)
    cells = [container.storage for container in containers]
    taken = reading(cells, _snapshots.take, cells)
    # These are written first, before each container takes its snapshot again.
    maker = ResultOf(operator.getitem, [*taken, maker], -1)
    values = [ResultOf(operator.getitem, snapshot, 0) for snapshot in taken]
    return link, (maker, containers, values, *rest)


def _own_reduction(function: Any) -> Any:
    return sys.modules["theano.compile.function_module"]._pickle_Function(function)


def _deep_copy(function: Any, memo: Any) -> Any:
    """A copy stays on the original's GPU, so it is not linked as a pickle is."""
    cells = [container.storage for container in function.input_storage]
    maker, containers, _, trusts_input = reading(
        cells, lambda: copy.deepcopy(_own_reduction(function)[1], memo)
    )
    duplicate = maker.create(containers, trustme=True)
    duplicate.trust_input = trusts_input
    return duplicate


def _keep_name(identify: Callable[..., Any], archive: Any, thing: Any) -> Any:
    """`pkl_utils.dump` names each file of its archive after the variable that has the array."""
    names = archive.ndarray_names
    if type(thing) is _Snapshot and id(thing.real[0]) in names:
        array = thing[0].__reduce__()[1][0] if type(thing[0]) is ResultOf else thing[0]
        names[id(array)] = names[id(thing.real[0])]
    return identify(archive, thing)
