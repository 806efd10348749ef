"""Makes the job for a `predict`, without Keras's own Python if it would pass the arrays on as they
are. In Python this would take a quarter of a quick call.
"""

cimport cython

import sys
from functools import partial

from threadctx._libraries.theano.pool.jobs import whole_job

cdef Py_ssize_t KERAS_BATCH_SIZE = 32


@cython.final
cdef class DirectPredict:
    """What it does not recognise goes to Keras's `predict`, which converts or refuses it.

    So does everything unless `is_plain`. `make_job` is the back end's.
    """

    cdef object array, predict, make_job
    cdef list shapes, phase

    def __init__(self, model, predict, make_job, bint is_plain):
        keras = sys.modules["keras"]
        self.array, self.predict, self.make_job = sys.modules["numpy"].ndarray, predict, make_job
        shapes = [tuple(shape) for shape in model._feed_input_shapes]
        is_plain = (
            is_plain
            and type(model).predict is keras.Model.predict
            and not model.stateful
            and all([shape and shape[0] is None for shape in shapes])
            and not any(map(keras.backend.is_sparse, model._feed_inputs))
        )
        self.shapes = shapes if is_plain else []
        self.phase = [0] if model._uses_dynamic_learning_phase() else []

    def job(self, tuple args, dict kwargs):
        size = batch_size_of(args[1:], kwargs) if kwargs or len(args) > 1 else KERAS_BATCH_SIZE
        arrays = self.inputs_of(args[0]) if args and size else None
        if arrays is None:
            job = whole_job(partial(self.by_keras, args, kwargs), uses_replica=False)
        elif len(arrays[0]) > size:
            job = whole_job(partial(self.in_batches, arrays, size))
        else:
            job = self.make_job(0, arrays + self.phase)
            job.finish = partial(finish, len(arrays[0]))
        job.given = args, kwargs
        return job

    cdef list inputs_of(self, x):
        """The arrays in `x`, if this can take them."""
        cdef list arrays = x if type(x) is list else [x]
        cdef tuple found, shape
        if len(arrays) != len(self.shapes) or not arrays:
            return None
        for array, shape in zip(arrays, self.shapes):
            if type(array) is not self.array:
                return None
            found = array.shape
            if not 1 < len(found) == len(shape) or not 0 < found[0] == len(arrays[0]):
                return None
            for at in range(1, len(shape)):
                if shape[at] is not None and shape[at] != found[at]:
                    return None
        return arrays

    def by_keras(self, args, kwargs, replica):
        return self.predict(*args, **kwargs)

    def in_batches(self, arrays, size, replica):
        rows, outputs = len(arrays[0]), []
        for start in range(0, rows, size):
            parts = replica.call(0, [x[start:start + size] for x in arrays] + self.phase)
            outputs = outputs or [room_for(rows, part) for part in parts]
            for output, part in zip(outputs, parts):
                output[start:start + size] = part
        return outputs[0] if len(outputs) == 1 else outputs


cdef object batch_size_of(tuple args, dict kwargs):
    """The one among `predict`'s other arguments, or None unless the rest are defaults."""
    options = dict(zip(("batch_size", "verbose"), args), **kwargs)
    is_plain = len(options) == len(args) + len(kwargs) and not options.pop("verbose", 0)
    size = options.pop("batch_size", None)
    size = KERAS_BATCH_SIZE if size is None else size
    return size if is_plain and not options and type(size) is int and size > 0 else None


def finish(Py_ssize_t rows, list outputs):
    for position, output in enumerate(outputs):
        if not output.ndim or len(output) != rows or not output.flags.c_contiguous:
            outputs[position] = room_for(rows, output)
            outputs[position][...] = output
    return outputs[0] if len(outputs) == 1 else outputs


cdef object room_for(rows, part):
    return sys.modules["numpy"].zeros((rows, *part.shape[1:]), part.dtype)
