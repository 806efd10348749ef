"""One caller's arguments, with what its thread had set when it made the call."""

cimport cython

from threadctx._libraries.torch.trees cimport Tree, rebuild

import torch

cdef object autocast_is_on = torch.is_autocast_enabled, autocast_dtype = torch.get_autocast_dtype
cdef object CPU = torch.device("cpu"), from_numpy = torch.from_numpy


@cython.final
cdef class TorchCall:
    """`home` is the device of its tensors, and `stream` the caller's there, unless the default.

    `layout` has all that a recording depends on, but for the number of rows. It is also the `key`
    if the tensors have rows. `skip_reason` says why the call can be neither joined nor replayed.
    """

    uses_replica = True

    def __init__(self, str device_type, tuple args, dict kwargs):
        cdef Tree tree = Tree((args, kwargs), False)
        cdef bint has_rows = True
        cdef list layout = [tree.spec]
        self.spec, self.leaves, self.rows = tree.spec, tree.leaves, 1
        self.autocast = autocast_dtype(device_type) if autocast_is_on(device_type) else None
        for leaf in self.leaves:
            device = CPU if leaf.is_cpu else leaf.device
            if self.home is not None and device is not self.home and device != self.home:
                self.is_mixed = True
            if self.home is None or self.home is CPU:
                self.home = device
        if self.home is None:
            self.skip_reason = "it has no tensor among its arguments"
            return
        if self.home is not CPU:
            self.stream = follow_callers_stream(self.home, self.leaves)
        if tree.oddity is not None or self.is_mixed:
            what = "tensors on several devices" if self.is_mixed else f"a {tree.oddity}"
            self.skip_reason = f"it has {what} among its arguments"
            return
        shapes = [tuple(leaf.shape) for leaf in self.leaves]
        for shape in shapes:
            has_rows &= len(<tuple>shape) > 0 and 0 != (<tuple>shape)[0] == (<tuple>shapes[0])[0]
        for leaf, shape in zip(self.leaves, shapes):
            layout += [leaf.dtype, (<tuple>shape)[1:] if has_rows else shape]
        self.layout = (has_rows, self.autocast, None if self.home is CPU else self.home, *layout)
        if has_rows:
            self.key, self.rows = self.layout, (<tuple>shapes[0])[0]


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


def replay_from_host(launcher, calls, spec, list dtypes):
    """The result of each call. `dtypes` has that of each output which NumPy lacks, or None."""
    cdef TorchCall call
    cdef list held = [], given = []
    for call in calls:
        held.append([leaf if leaf.is_contiguous() else leaf.contiguous() for leaf in call.leaves])
        given.append((call.rows, [(leaf.data_ptr(), leaf.nbytes) for leaf in held[-1]]))
    return [
        rebuild(spec, [
            from_numpy(array) if dtype is None else from_numpy(array).view(dtype)
            for array, dtype in zip(arrays, dtypes)])
        for arrays in launcher.run(given)]
