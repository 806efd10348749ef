import threading

import pytest
from support import cuda, on_thread
from support.sticky_errors import cause_sticky_error

import threadctx
from threadctx import DriverError, gpu_context
from threadctx._gpus import health
from threadctx._gpus.sticky_errors import sticky_error
from threadctx._hosts import middleware
from threadctx.integrations import wsgi
from threadctx.testing import inject_error


@pytest.mark.any_gpu
def test_only_a_sticky_error_is_found(real):
    gpu = gpu_context(0)

    def verdicts():
        errors = on_thread(lambda: sticky_error(gpu)), sticky_error(gpu, is_alone=True)
        return {error and error.code for error in errors}

    assert (verdicts(), threadctx.cuda_initialized()) == ({None}, False)
    cuda.init()
    assert (verdicts(), cuda.has_primary(0)) == ({None}, False)
    cuda.push(gpu.handle)
    with pytest.raises(AssertionError, match="gave 2"):
        cuda.alloc(1 << 45)
    assert (verdicts(), cuda.stack()) == ({None}, [gpu.handle])
    if not real:
        with inject_error("cuEventCreate", 2, times=2):
            assert verdicts() == {None}
    cause_sticky_error()
    assert verdicts() == {700}
    assert "an illegal memory access (CUDA error 700)" in str(sticky_error(gpu))


@pytest.mark.real_gpu
def test_looking_spoils_no_recording_on_another_thread():
    import torch

    graph, values = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
    values += 1
    with torch.cuda.graph(graph):
        values += 1
        assert on_thread(sticky_error, gpu_context(0)) is None
    graph.replay()
    assert values.tolist() == [2] * 4


@pytest.mark.simulated_gpus(2)
def test_an_error_that_was_met_on_another_gpu_is_reported():
    cuda.init()
    health.set_aside(1, DriverError("no context", 2, "", ""))
    assert sticky_error(gpu_context(0)) is None
    health.set_aside(1, DriverError("an assert", 710, "", ""), for_good=True)
    assert sticky_error(gpu_context(0)).code == 710


@pytest.mark.parametrize("spoilt", [[1], [0, 1]], ids=str)
@pytest.mark.simulated_gpus(2)
def test_the_middleware_ends_after_an_error_that_was_met_between_requests(spoilt, monkeypatch):
    ended, statuses = threading.Event(), []
    monkeypatch.setattr(middleware, "_end_process", lambda gpus: ended.set())
    app = wsgi.GpuMiddleware(lambda environ, start: [start("200 OK", [])])
    app({}, lambda status, headers: statuses.append(status[:3]))
    for gpu in spoilt:
        health.set_aside(gpu, DriverError("an assert", 710, "", ""), for_good=True)
    app({}, lambda status, headers: statuses.append(status[:3]))
    assert (statuses, list(threadctx.failing_gpus())) == (["200", "503"], spoilt)
    assert ended.wait(60)
