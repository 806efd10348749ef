"""Scopes, streams and replay, with only the calls that older drivers have."""

import pytest
from support import program, python

from threadctx.testing import simulated_env

drivers = pytest.mark.parametrize("version", ["11.4", "12.0", "12.4"])


@drivers
def test_scopes_and_streams(version):
    source = f"""
        from support import cuda
        from threadctx import *

        assert report()["driver_version"] == "{version}"
        has = lambda name: hasattr(cuda.library(), name)
        assert has("cuCtxGetId") == ({version} >= 12)
        assert has("cuGreenCtxCreate") == ({version} == 12.4) and not has("cuGreenCtxStreamCreate")
        with gpu_context(1), GpuThreadPoolExecutor(2, devices=[0], private_streams=True) as pool:
            assert pool.submit(lambda: current_stream().device).result() == 0
            with driver.push_context(private := cuda.private()):
                binding = capture()
            assert binding(cuda.current)() == private
            assert driver.get_device() == 1
        cuda.destroy(private)
        try:
            binding(print)("entered")
        except DriverError:
            print("refused")
    """
    assert program(source, env=simulated_env(2, driver=version)).stdout == "refused\n"


@drivers
@pytest.mark.theano
def test_replay(version):
    source = """
        import numpy as np
        from support import import_theano
        from threadctx.integrations.theano import FunctionPool

        theano = import_theano("device=cuda0")
        x, weights = theano.tensor.fmatrix(), theano.shared(2 * np.eye(2, dtype="float32"))
        pool = FunctionPool(theano.function([x], x.dot(weights)), 1, replay=True)
        assert [pool([[n, 1]]).tolist() for n in range(10)] == [[[2 * n, 2]] for n in range(10)]
        print(pool.stats()["replayed"])
    """
    assert program(source, env=simulated_env(driver=version)).stdout == "7\n"


def test_choosing_the_version():
    assert simulated_env(1, simulated_env(driver=" 12 ")) == simulated_env(1)
    command = ["-m", "threadctx", "simulate", "--driver"]
    assert "cuda-11.4" in python(*command, "11.4", "printenv", "LD_LIBRARY_PATH").stdout
    assert "11.4, 12.0" in python(*command, "9", "true", status=2).stderr
