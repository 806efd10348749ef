"""A context that has been entered before takes a shorter path, which must keep every check."""

import contextlib
import warnings
import weakref

import pytest
from support import cuda, in_fork

import threadctx
from threadctx import GpuThreadPoolExecutor, StackRepairedWarning, capture, gpu_context


def warmed(binding):
    for _ in range(4):
        with binding:
            pass
    return binding


def private_binding():
    cuda.push(cuda.private())
    binding = capture()
    cuda.pop()
    return binding


@pytest.mark.any_gpu
def test_a_destroyed_context_is_refused():
    binding = private_binding()
    cuda.destroy(warmed(binding).handle)
    cuda.private()  # which may take the old one's address
    with pytest.raises(threadctx.DriverError, match="destroyed"), binding:
        pass
    assert cuda.stack() == []


@pytest.mark.any_gpu
def test_a_reset_gpu_is_revived():
    binding = warmed(gpu_context(0))
    cuda.ok("cuDevicePrimaryCtxReset_v2", 0)
    with binding:
        assert cuda.try_alloc() == 0


@pytest.mark.any_gpu
def test_a_late_fork_is_refused():
    assert isinstance(in_fork(warmed(gpu_context(0)).__enter__), threadctx.ForkError)


@pytest.mark.any_gpu
@pytest.mark.parametrize("decorated", [False, True])
def test_a_finished_scope_keeps_nothing_alive(decorated):
    binding = warmed(gpu_context(0))
    if decorated:
        binding(int)()
    gone = weakref.ref(binding)
    del binding
    assert gone() is None


@pytest.mark.any_gpu
def test_a_finalizer_may_enter_a_scope_while_one_ends():
    seen, private = [], private_binding()
    with warmed(gpu_context(0)):
        with contextlib.ExitStack() as scopes:
            inner = scopes.enter_context(gpu_context(0))
            weakref.finalize(inner, private(lambda: seen.append(cuda.stack())))
            del inner
        assert seen == [[cuda.primary(0), private.handle]]
    assert cuda.stack() == []


@pytest.mark.any_gpu
def test_a_task_that_leaks_a_push_is_reported():
    context = cuda.primary(0)
    with GpuThreadPoolExecutor(1, devices=[0]) as pool:
        with warnings.catch_warnings(record=True) as caught:
            pool.submit(warnings.simplefilter, "always").result()
            for _ in range(4):
                pool.submit(int).result()
            pool.submit(cuda.push, context).result()
        assert [warning.category for warning in caught] == [StackRepairedWarning]
        assert pool.submit(cuda.stack).result() == [context]
