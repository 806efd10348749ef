"""A graph that copies its input through the GPU to its output, which the simulator can run too."""

import numpy as np
import pytest
from support import cuda, in_fork, on_thread

from threadctx import DriverError, ForkError, gpu_context
from threadctx._driver.graphs import Graph, PinnedMemory
from threadctx._driver.streams import DEFAULT_STREAM, new_stream
from threadctx._serving.replay.launcher import Launcher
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

    return Launcher(Graph(stream, work), DEFAULT_STREAM, [source], [sink], rows), sink


@pytest.mark.any_gpu
def test_each_call_gets_its_own_rows_on_any_thread():
    (launcher, sink), x = echo(), np.arange(9, dtype="float32").reshape(3, 3)
    by_address = x[1:].ctypes.data, x[1:].nbytes
    (first,), (rest,) = on_thread(launcher.run, [(1, [x[:1]]), (2, [by_address])])
    np.testing.assert_equal([first, rest, sink[3]], [x[:1], x[1:], x[0]])
    launcher.run([(3, [x + 1])])
    assert (first.base, rest.tolist(), cuda.stack()) == (None, x[1:].tolist(), [])
    assert isinstance(in_fork(lambda: launcher.run([(3, [x])])), ForkError)


@pytest.mark.any_gpu
def test_an_output_keeps_its_layout_and_bad_inputs_are_refused():
    launcher, x = echo(2, "F")[0], np.arange(6, dtype="float32").reshape(2, 3)
    np.testing.assert_equal(launcher.run([(2, [x])]), [[x.T]])
    for calls in ([(2, [x[:1]])], [(2, [x]), (2, [x])], [(2, [np.asfortranarray(x)])]):
        with pytest.raises((RuntimeError, ValueError)):
            launcher.run(calls)


@pytest.mark.simulated_gpus(1)
@pytest.mark.parametrize(
    "call", ["cuStreamBeginCapture", "cuStreamEndCapture", "cuGraphInstantiateWithFlags"]
)
def test_a_failed_capture_leaves_the_thread_as_it_was(call):
    with inject_error(call, 2), pytest.raises(DriverError):
        echo()
    assert (cuda.stack(), len(echo()[0].run([(1, [np.ones(3, "float32")])]))) == ([], 1)
