import os
import sys
from ctypes import byref, c_size_t, c_void_p

import pytest
from support import cuda, program, python

import threadctx
from threadctx.testing import inject_error, simulated_env

COUNT = "import threadctx; print(len(threadctx.devices()))"


@pytest.mark.parametrize("gpus", [0, 3, 8])
def test_simulate_runs_a_command(gpus):
    done = python("-m", "threadctx", "simulate", "--gpus", gpus, "--", sys.executable, "-c", COUNT)
    assert done.stdout == f"{gpus}\n"


def test_simulate_passes_arguments_as_text_and_returns_the_status():
    source = "import sys; print(sys.argv[1:]); sys.exit(7)"
    words = ["a b", "$HOME;", "--", "--gpus"]
    done = python("-m", "threadctx", "simulate", sys.executable, "-c", source, *words, status=7)
    assert done.stdout == f"{words}\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--gpus", "9", "--", "true"], 2, "0 to 8 GPUs"),
        (["--gpus", "2"], 2, "give a command"),
        (["--", "no-such-command"], 127, "cannot run 'no-such-command'"),
    ],
)
def test_simulate_explains_bad_input(arguments, status, message):
    error = python("-m", "threadctx", "simulate", *arguments, status=status).stderr
    assert message in error
    assert "Traceback" not in error


def test_simulated_env_leaves_ours_alone():
    before = dict(os.environ)
    assert program(COUNT, env=simulated_env(2)).stdout == "2\n"
    assert os.environ == before


@pytest.mark.simulated_gpus(2)
def test_memory_is_counted_and_goes_with_its_context():
    cuda.push(cuda.primary(1))
    free = cuda.free_memory()
    context = cuda.private(1)
    cuda.push(context)
    cuda.alloc(1 << 20)
    assert cuda.free_memory() == free - (1 << 20)
    assert cuda.call("cuMemAlloc_v2", byref(c_void_p()), c_size_t(1 << 40)) == 2
    cuda.destroy(context)
    assert cuda.free_memory() == free


@pytest.mark.simulated_gpus(1)
def test_a_copy_outside_an_allocation_is_refused():
    cuda.push(cuda.primary(0))
    address = c_void_p(cuda.alloc(64))
    assert cuda.call("cuMemcpyHtoD_v2", address, bytes(65), c_size_t(65)) == 1


@pytest.mark.simulated_gpus(1)
def test_injected_errors():
    with threadctx.gpu_context(0):
        with inject_error("cuMemAlloc", 2, after=1, times=2) as injected:
            assert [cuda.try_alloc() for _ in range(4)] == [0, 2, 2, 0]
        assert injected.raised == 2
        with inject_error("cuMemAlloc", 2) as unused:
            pass
        assert (unused.raised, cuda.try_alloc()) == (0, 0)
    with pytest.raises(ValueError, match="no call 'cuMisspelt'"), inject_error("cuMisspelt", 2):
        pass


@pytest.mark.theano
@pytest.mark.simulated_gpus(1)
def test_pygpu_multiplies_matrices_but_cannot_launch():
    import numpy as np
    import pygpu.blas

    context = pygpu.init("cuda0")
    a, b = np.random.default_rng(0).random((2, 5, 5), dtype="float32")
    on_gpu = pygpu.array(a, context=context), pygpu.array(b, context=context)
    np.testing.assert_allclose(pygpu.blas.gemm(2, *on_gpu, 0, trans_b=True), 2 * a @ b.T, rtol=1e-5)
    kernel = pygpu.gpuarray.GpuKernel("void k(int n) {}", "k", ["int32"], context=context)
    with pytest.raises(pygpu.gpuarray.GpuArrayException, match="not supported by the threadctx"):
        kernel(1, n=1)
