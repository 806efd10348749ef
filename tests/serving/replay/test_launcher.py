"""A graph that copies its input through the GPU to its output, which the simulator can run too."""

import numpy as np
import pytest
from support import cuda, in_fork, on_thread

from threadctx import DriverError, ForkError, gpu_context
from threadctx._driver.graphs import Graph, PinnedMemory
from threadctx._driver.streams import DEFAULT_STREAM, new_stream
from threadctx._serving.replay.launcher import ArrayLauncher
from threadctx.testing import inject_error


@gpu_context(0)
def echo(rows=4, order="C"):
    stream, size = new_stream(blocking=False, for_recording=True), rows * 12
    pinned, on_gpu = PinnedMemory(stream, 2 * size), cuda.alloc(size)
    source = np.ndarray((rows, 3), "float32", pinned)
    sink = np.ndarray(
        (rows, 3) if order == "C" else (3, rows), "float32", pinned, size, order=order
    )

    def work():
        stream.upload(on_gpu, source.ctypes.data, size)
        stream.download(sink.ctypes.data, on_gpu, size)

    return ArrayLauncher(Graph(stream, work), DEFAULT_STREAM, [source], [sink])


@pytest.mark.any_gpu
def test_each_call_gets_arrays_of_its_own_on_any_thread():
    launcher, x = echo(3), np.arange(9, dtype="float32").reshape(3, 3)
    (first,) = on_thread(launcher.run, [x])
    launcher.run([x + 1])
    assert (first.base, first.tolist(), cuda.stack()) == (None, x.tolist(), [])
    assert isinstance(in_fork(lambda: launcher.run([x])), ForkError)


@pytest.mark.any_gpu
def test_an_output_keeps_its_layout_and_bad_inputs_are_refused():
    launcher, x = echo(2, "F"), np.arange(6, dtype="float32").reshape(2, 3)
    np.testing.assert_equal(launcher.run([x]), [x.T])
    for given in (x[:1], np.asfortranarray(x)):
        with pytest.raises((RuntimeError, ValueError)):
            launcher.run([given])


@pytest.mark.simulated_gpus(1)
@pytest.mark.parametrize(
    "call", ["cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphInstantiateWithFlags"]
)
def test_a_failed_capture_leaves_the_thread_as_it_was(call):
    with inject_error(call, 2), pytest.raises(DriverError):
        echo()
    assert (cuda.stack(), len(echo(1).run([np.ones(3, "float32")]))) == ([], 1)
