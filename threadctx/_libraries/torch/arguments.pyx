"""One caller's arguments, with what its thread had set when it made the call."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uintptr_t

from threadctx._libraries.torch.trees cimport Tree, is_constant

import torch
from torch.utils._device import DeviceContext

cdef object autocast_is_on = torch.is_autocast_enabled, autocast_dtype = torch.get_autocast_dtype
cdef object count_modes = torch._C._len_torch_function_stack
cdef object CPU = torch.device("cpu"), INT64 = torch.int64, INT32 = torch.int32
cdef tuple NO_SETTINGS = (None, None)
cdef Py_ssize_t SHORTEST = 16, MAX_LAYOUTS = 4096


@cython.final
cdef class Kind:
    """Calls with the same keywords, flags and dtypes, whatever their shapes.

    `limits` has each tensor that indexes a table, with the table's length for each of its columns.
    `largest` is the most elements that a row has had in a call whose indexes were checked.
    """

    def __init__(self):
        self.limits = []


@cython.final
cdef class Layout:
    """Calls that differ in nothing but their rows, and their lengths if it has `pads`.

    Those are the value that each tensor is padded with, or None. `shortest` is the least bucket.
    """


@cython.final
cdef class TorchCall(Call):
    """`home` is the device of its tensors, and `stream` the caller's there, unless the default.

    `settings` has the caller's autocast and default device, and then each ContextVar that the model
    reads, with its value. With no `layout` it can be neither joined nor replayed. A call
    that `is_item` gets its result with no batch axis.
    """

    def tensors(self):
        """A tokenizer's lists are kept as bytes, since freeing a tensor gives up the GIL."""
        return [
            torch.frombuffer(part, dtype=INT64)[None] if type(part) is bytearray else part
            for part in self.parts]

    cpdef TorchCall with_tensors(self, list tensors, Py_ssize_t length):
        """A call of the same layout."""
        cdef TorchCall call = TorchCall.__new__(TorchCall)
        call.spec, call.home, call.settings = self.spec, self.home, self.settings
        call.kind, call.layout, call.key = self.kind, self.layout, self.key
        call.bucket, call.max_rows = self.bucket, self.max_rows
        call.parts, call.length = tensors, length
        call.rows = 1 if self.key is None else len(tensors[0])
        return call

    def with_item(self, item):
        """A raw call with the same options and settings."""
        cdef TorchCall call = TorchCall.__new__(TorchCall)
        call.args, call.kwargs, call.skip_reason = (item,), self.kwargs, self.skip_reason
        call.settings, call.modes, call.locals = self.settings, self.modes, self.locals
        call.is_raw, call.key = True, self.key
        return call

    cdef Move span_of(self, Py_ssize_t at) except *:
        """Where a part's bytes are, on the CPU."""
        part = self.parts[at]
        if type(part) is bytearray:
            return Move(NULL, <bytearray>part, len(<bytearray>part))
        if not part.is_contiguous():
            part = self.parts[at] = part.contiguous()
        return Move(NULL, <char *><uintptr_t>part.data_ptr(), part.nbytes)

    cpdef bint is_in_range(self) except -1:
        """False if an index may be out of range, which only a checked run can settle."""
        cdef Py_ssize_t at, count, position, columns
        cdef int64_t value
        cdef const int64_t *limits
        for at, table in self.kind.limits:
            part, limits, columns = self.parts[at], <int64_t *><char *>table, len(table) // 8
            is_list = type(part) is bytearray
            if columns > 1 and columns != (len(part) // 8 if is_list else (1, *part.shape)[-1]):
                return False
            if not is_list and not (part.is_cpu and part.is_contiguous()):
                bounds = torch.frombuffer(table, dtype=INT64).to(part.device)
                if ((part < 0) | (part >= bounds)).any():
                    return False
                continue
            span, is_wide = self.span_of(at), is_list or part.dtype is INT64
            count = span.size // (8 if is_wide else 4)
            for position in range(count):
                value = ((<int64_t *>span.source)[position] if is_wide
                         else (<int32_t *>span.source)[position])
                if not 0 <= value < limits[position % columns if columns > 1 else 0]:
                    return False
        return True


@cython.final
cdef class Describer:
    """Makes a pool's calls. `variables` and `locals` grow as the model is seen to read them."""

    cdef str device_type
    cdef object pad
    cdef Py_ssize_t max_rows
    cdef bint is_fine
    cdef dict layouts, kinds
    cdef list placeholders
    cdef public list variables, locals

    def __init__(self, str device_type, pad, Py_ssize_t max_rows, bint is_fine):
        self.device_type, self.pad, self.max_rows = device_type, pad, max_rows
        self.is_fine, self.layouts, self.kinds = is_fine, {}, {}
        self.variables, self.locals, self.placeholders = [], [], []

    def describe(self, tuple args, dict kwargs):
        cdef TorchCall call = self.begin(args, kwargs)
        cdef Tree tree = Tree((args, kwargs), False)
        return self.finish(call, tree, tree.leaves)

    def raw(self, tuple args, dict kwargs):
        """An item for `preprocess`."""
        if len(args) != 1:
            raise TypeError(
                f"With preprocess, a call takes one item, not {len(args)}. Put its parts in a "
                "tuple, and give the model's options by keyword."
            )
        cdef TorchCall call = self.begin(args, kwargs)
        call.is_raw, call.key = True, ()
        return call

    def items(self, raws, names, rows):
        """The call for each raw one's entries, which go to the model under `names` or by position.

        Plain lists of tokens differ only in their length, so the first is a pattern for the rest.
        """
        cdef TorchCall raw, call, pattern = None
        cdef Py_ssize_t length
        for raw, entries in zip(raws, rows):
            parts = [as_part(entry) for entry in entries]
            has_options = raw.kwargs or raw.modes or raw.locals or raw.settings is not NO_SETTINGS
            length = 0 if has_options else length_of_lists(parts)
            if length and pattern is not None and pattern.layout.padding_reason is None:
                call = pattern.with_tensors(parts, length)
                call.rows, call.is_item = 1, True
                self.put_in_bucket(call)
            else:
                call = self.item(raw, names, parts)
                pattern = call if length and call.family is not None else pattern
            yield call

    cdef TorchCall item(self, TorchCall raw, names, list parts):
        cdef TorchCall call = TorchCall.__new__(TorchCall)
        call.settings, call.modes, call.locals = raw.settings, raw.modes, raw.locals
        call.skip_reason, call.is_item = raw.skip_reason, True
        while len(self.placeholders) < len(parts):
            self.placeholders.append(torch.empty(0, device=CPU))
        given = self.placeholders[:len(parts)]
        if names is None:
            tree = Tree((tuple(given), raw.kwargs), False)
        else:
            tree = Tree(((), dict(zip(names, given), **raw.kwargs)), False)
        return self.finish(call, tree, parts + (<Tree>tree).leaves[len(parts):])

    def has_state(self):
        """Whether any kind of call that has ended was not seen to leave the model as it was."""
        for kind in list(self.kinds.values()):
            if (<Kind>kind).is_watched and not (<Kind>kind).is_stateless:
                return True
        return False

    cdef TorchCall begin(self, tuple args, dict kwargs):
        cdef TorchCall call = TorchCall.__new__(TorchCall)
        call.args, call.kwargs, call.settings = args, kwargs, NO_SETTINGS
        autocast = autocast_dtype(self.device_type) if autocast_is_on(self.device_type) else None
        default = None
        for mode in map(torch._C._get_function_stack_at, range(count_modes())):
            if type(mode) is DeviceContext:
                default = mode.device
            else:
                call.modes = [*(call.modes or ()), mode]
                call.skip_reason = f"its caller has a {type(mode).__name__}"
        if autocast is not None or default is not None or self.variables:
            values = [(variable, value_of(variable)) for variable in self.variables]
            for variable, value in values:
                if value and not is_constant(value[0]):
                    call.skip_reason = f"it reads an object from the ContextVar {variable.name}"
            call.settings = (autocast, default, *values)
        if self.locals:
            call.locals = [(each, vars(each).copy()) for each in self.locals]
        return call

    cdef TorchCall finish(self, TorchCall call, Tree tree, list parts):
        cdef list dtypes = [], shapes = []
        call.spec, call.parts = tree.spec, parts
        for part in parts:
            if type(part) is bytearray:
                device, dtype, shape = CPU, INT64, (1, len(<bytearray>part) // 8)
            else:
                device, dtype = CPU if part.is_cpu else part.device, part.dtype
                shape = () if tree.oddity else tuple(part.shape)
            dtypes.append(dtype)
            shapes.append(shape)
            if call.home is not None and device is not call.home and device != call.home:
                call.is_mixed = True
            if call.home is None or call.home is CPU:
                call.home = device
        if call.home is not None and call.home is not CPU:
            call.stream = follow_callers_stream(call.home, call.tensors())
        if call.home is None:
            call.skip_reason = "it has no tensor among its arguments"
        elif tree.oddity is not None or call.is_mixed:
            what = "tensors on several devices" if call.is_mixed else f"a {tree.oddity}"
            call.skip_reason = f"it has {what} among its arguments"
        if call.skip_reason is not None:
            call.kind = self.kind_for(tree.spec, dtypes)
        elif self.pad is None or not self.lay_out(call, dtypes, shapes, True):
            self.lay_out(call, dtypes, shapes, False)
        return call

    cdef Kind kind_for(self, spec, list dtypes):
        (_, positional), (_, named, names) = spec[1]
        flags = [part[1] for part in positional + named if type(part) is tuple and (
            part[1] is None or type(part[1]) is bool)]
        key = len(positional), names, *flags, *dtypes
        return self.kinds.get(key) or self.kinds.setdefault(key, Kind())

    cdef bint lay_out(self, TorchCall call, list dtypes, list shapes, bint pads) except -1:
        """Returns False if it `pads` and this call cannot be padded."""
        cdef tuple shape
        cdef Layout layout
        cdef Py_ssize_t length = 0, rows = (<tuple>shapes[0] or (0,))[0]
        cdef list form = [call.spec, call.settings, None if call.home is CPU else call.home]
        for shape in shapes:
            rows = rows if shape and shape[0] == rows else 0
            length = length or (shape[1] if pads and len(shape) > 1 else 0)
        if pads and not (rows and length):
            return False
        for shape in shapes:
            is_padded = pads and len(shape) > 1 and shape[1] == length
            form.append((None,) + shape[2:] if is_padded else shape[1:] if rows else (shape,))
        key = tuple(form + dtypes)
        if (found := self.layouts.get(key)) is None:
            if len(self.layouts) >= MAX_LAYOUTS:
                self.layouts.pop(next(iter(self.layouts.copy())), None)
            layout = Layout.__new__(Layout)
            layout.pads = self.pads_for(call.spec, form[3:]) if pads else ()
            found = self.layouts.setdefault(key, (layout, self.kind_for(call.spec, dtypes)))
        layout, call.kind = found
        if layout.padding_reason is not None:
            call.skip_reason = layout.padding_reason
            return False
        call.layout, call.rows, call.length = layout, rows or 1, length
        if pads:
            self.put_in_bucket(call)
        elif rows:
            call.key = layout
        else:
            call.skip_reason = "its tensors do not all have the same number of rows"
        return True

    cdef int put_in_bucket(self, TorchCall call) except -1:
        cdef Layout layout = call.layout
        call.family, call.bucket = layout, self.bucket_for(call.length)
        layout.shortest = min(layout.shortest or call.bucket, call.bucket)
        call.key, call.max_rows = (layout, call.bucket), self.max_rows_for(layout, call.bucket)
        return 0

    cdef tuple pads_for(self, spec, list shapes):
        _, named, names = spec[1][1]
        values = {}
        if isinstance(self.pad, dict):
            values = {at: self.pad.get(name, 0) for at, name in zip(named, names)}
        usual = 0 if isinstance(self.pad, dict) else self.pad
        return tuple([values.get(at, usual) if shape[:1] == (None,) else None
                      for at, shape in enumerate(shapes)])

    cpdef Py_ssize_t bucket_for(self, Py_ssize_t length) noexcept:
        """A power of two, or for recordings from 32 also half-way to the next."""
        cdef Py_ssize_t size = SHORTEST
        while size < length:
            size *= 2
        return size * 3 // 4 if self.is_fine and size > 32 and length <= size * 3 // 4 else size

    cpdef Py_ssize_t max_rows_for(self, Layout layout, Py_ssize_t bucket) noexcept:
        """Long calls make smaller batches, which take about the time and memory of the others."""
        share = 1 if bucket <= 4 * layout.shortest else 2 if bucket <= 8 * layout.shortest else 4
        return max(self.max_rows // share, min(self.max_rows, 4))


cdef tuple value_of(variable):
    """With its type, since 1 and True are equal. Empty if it has none."""
    try:
        return variable.get(), type(variable.get())
    except LookupError:
        return ()


cdef Py_ssize_t length_of_lists(list parts) except -1:
    """0 unless all were lists of integers, of one length."""
    for part in parts:
        if type(part) is not bytearray or len(part) != len(parts[0]):
            return 0
    return len(parts[0]) // 8


cdef object as_part(entry):
    cdef bytearray part
    cdef Py_ssize_t at
    if type(entry) is list and entry:
        part = bytearray(8 * len(<list>entry))
        for at, number in enumerate(<list>entry):
            if type(number) is not int:
                break
            (<int64_t *><char *>part)[at] = number
        else:
            return part
    return (entry if isinstance(entry, torch.Tensor) else torch.as_tensor(entry, device=CPU))[None]


cdef object follow_callers_stream(device, list leaves):
    """The pool reads arguments on the default stream, which must wait for the caller's."""
    if device.type != "cuda" or not torch._C._cuda_getCurrentRawStream(device.index):
        return None
    own, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    default.wait_stream(own)
    for leaf in leaves:
        if leaf.device == device:
            leaf.record_stream(default)
    return own
