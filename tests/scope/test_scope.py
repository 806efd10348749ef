import contextlib
import inspect
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cuda, in_fork, on_thread, program

import threadctx
from threadctx import ScopeError, StackRepairedWarning, capture, driver, gpu_context
from threadctx.testing import simulated_env


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus("cuda2")
def test_a_new_thread_enters_and_leaves():
    def work():
        with gpu_context("cuda2") as binding:
            assert (binding.device, binding.handle) == (2, cuda.current())
            assert cuda.device_of(cuda.alloc()) == 2
        return cuda.stack()

    assert on_thread(work) == []


@pytest.mark.simulated_gpus(2)
@pytest.mark.no_leaked_context
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_restores_each_level(error):
    seen = []

    def nest(levels):
        if not levels:
            raise error
        with gpu_context(levels[0]):
            try:
                nest(levels[1:])
            finally:
                seen.append((driver.get_device(), len(cuda.stack())))

    with pytest.raises(error):
        nest([0, 1, 0])
    assert seen == [(0, 3), (1, 2), (0, 1)]


@pytest.mark.simulated_gpus(4)
def test_one_binding_gives_each_thread_its_own_context_back():
    binding, together = gpu_context(3), threading.Barrier(4, timeout=30)

    def work(start):
        if start:
            cuda.push(start)
        with binding, binding:
            together.wait()
            inside = driver.get_device()
        return inside, cuda.stack()

    starts = [None, cuda.primary(0), cuda.primary(1), cuda.private(2)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, starts)) == [(3, [start] if start else []) for start in starts]


@pytest.mark.simulated_gpus(3)
def test_an_overwritten_top_is_normal():
    driver.set_device(0)
    with gpu_context(1):
        driver.set_device(2)
    assert cuda.stack() == [cuda.primary(0)]


@pytest.mark.any_gpu
def test_an_unbalanced_body_is_repaired():
    a, b, stray, target = cuda.private(), cuda.private(), cuda.private(), cuda.primary(0)
    for start in ([], [a], [a, b], [b, a, b]):
        for pops, pushes in [
            (0, [stray]),
            (0, [target] * 3),
            (1, []),
            (2, []),
            (0, [stray, a, target]),
        ]:
            if pops > len(start) + 1 or (pops == 2 and len(start) == 3):
                continue
            if start == [a]:
                pushes = [context for context in pushes if context != a]  # that would look balanced

            def work(start=start, pops=pops, pushes=pushes):
                for context in start:
                    cuda.push(context)
                with pytest.warns(StackRepairedWarning, match="Balance each push"):
                    with gpu_context(0):
                        for _ in range(pops):
                            cuda.pop()
                        for context in pushes:
                            cuda.push(context)
                return cuda.stack()

            assert on_thread(work) == start, (start, pops, pushes)


@pytest.mark.simulated_gpus(3)
def test_emptying_the_stack_does_not_break_the_outer_scopes():
    with gpu_context(0):
        with gpu_context(1):
            with pytest.warns(StackRepairedWarning), gpu_context(2):
                while cuda.current():
                    cuda.pop()
            assert driver.get_device() == 1
        assert driver.get_device() == 0
    assert cuda.stack() == []


@pytest.mark.simulated_gpus(1)
def test_the_bodys_exception_wins_over_a_warning_turned_error():
    warnings.simplefilter("error")
    with pytest.raises(ZeroDivisionError), gpu_context(0):
        cuda.push(cuda.current())
        raise ZeroDivisionError
    assert cuda.stack() == []


@pytest.mark.simulated_gpus(2)
def test_leaving_out_of_order():
    first, second = gpu_context(0), gpu_context(1)
    first.__enter__()
    second.__enter__()
    with pytest.raises(ScopeError, match="decorator"):
        first.__exit__(None, None, None)
    assert driver.get_device() == 1
    second.__exit__(None, None, None)
    assert cuda.stack() == []
    with pytest.raises(ScopeError):
        first.__exit__(None, None, None)


@pytest.mark.simulated_gpus(2)
def test_leaving_on_another_thread():
    with gpu_context(0) as binding:
        with pytest.raises(ScopeError, match="Leave it where it was entered"):
            on_thread(binding.__exit__, None, None, None)
        assert driver.get_device() == 0
    with pytest.warns(StackRepairedWarning, match="still open"), gpu_context(0):
        lost = gpu_context(1).__enter__()
        with pytest.raises(ScopeError):
            on_thread(lost.__exit__, None, None, None)
    assert cuda.stack() == []


@pytest.mark.any_gpu
def test_inherited_scopes_end_quietly_in_a_fork():
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(gpu_context(0))
        scopes.enter_context(gpu_context(0))
        assert in_fork(scopes.close) is None
        assert len(cuda.stack()) == 2


@pytest.mark.any_gpu
def test_a_private_context_is_entered_until_it_is_destroyed():
    context = cuda.private()
    cuda.push(context)
    binding = capture()
    cuda.pop()
    assert on_thread(binding(cuda.current)) == context
    assert not cuda.has_primary(0)
    cuda.destroy(context)
    cuda.private()  # which may take the old one's address
    driver.set_device(0)
    with pytest.raises(threadctx.DriverError, match="destroyed") as caught, binding:
        pass
    assert (caught.value.code, caught.value.name) == (709, "CUDA_ERROR_CONTEXT_IS_DESTROYED")
    assert cuda.stack() == [cuda.primary(0)]


@pytest.mark.real_gpu
@pytest.mark.cuda_core
def test_a_green_context_is_restored_and_captured():
    from cuda.bindings import driver as cu

    def value(result):
        assert result[0] == 0
        return result[1]

    cuda.primary(0)
    whole = value(cu.cuDeviceGetDevResource(0, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    description = value(cu.cuDevResourceGenerateDesc([whole], 1))
    green = int(value(cu.cuCtxFromGreenCtx(value(cu.cuGreenCtxCreate(description, 0, 1)))))
    cuda.push(green)
    with gpu_context(0):
        assert cuda.current() == cuda.primary(0)
    assert cuda.current() == green
    assert on_thread(capture()(cuda.current)) == green


@pytest.mark.fresh_process
@pytest.mark.no_cuda_init
def test_cpu_binds_nothing():
    with gpu_context(" CPU ") as binding:
        assert (binding.device, binding.handle, driver.current_context()) == (None, None, None)
        assert on_thread(capture()(driver.current_context)) is None


def test_a_binding_is_immutable():
    binding = gpu_context(0)
    assert gpu_context(binding) is binding
    for name in ("device", "handle", "_target", "anything"):
        with pytest.raises(AttributeError):
            setattr(binding, name, 1)
    with pytest.raises(TypeError, match="gpu_context"):
        threadctx.Binding()


@pytest.mark.simulated_gpus(2)
def test_a_stray_exit_leaves_no_mark_on_later_scopes():
    outer, inner = gpu_context(0), gpu_context(1)
    with pytest.raises(ScopeError):
        on_thread(inner.__exit__, None, None, None)
    outer.__enter__(), inner.__enter__()
    with pytest.raises(ScopeError, match="later one"):
        outer.__exit__(None, None, None)
    assert driver.get_device() == 1
    inner.__exit__(None, None, None)
    assert cuda.stack() == []


def test_public_callables_have_signatures():
    things = [getattr(home, name) for home in (threadctx, driver) for name in home.__all__]
    errors = [thing for thing in things if isinstance(thing, type) and issubclass(thing, Exception)]
    signatures = {
        thing: str(inspect.signature(thing))
        for thing in things
        if callable(thing) and thing not in errors
    }
    assert (signatures[gpu_context], signatures[driver.set_device]) == ("(target)", "(n)")
    binding = gpu_context(0)
    assert list(inspect.signature(binding).parameters) == ["function"]
    for name, count in {"__enter__": 0, "__exit__": 3, "__aenter__": 0, "__aexit__": 3}.items():
        assert len(inspect.signature(getattr(binding, name)).parameters) == count


@pytest.mark.parametrize("earlier", ["", "gpu_context(0)(int)()"])
def test_a_scope_works_in_a_finaliser_at_exit(earlier):
    source = f"""
        from threadctx import driver, gpu_context

        class Engine:
            def __del__(self):
                with gpu_context("cuda1"):
                    print(driver.get_device())

        engine = Engine()
        {earlier}
    """
    done = program(source, env=simulated_env(2))
    assert (done.stdout, done.stderr) == ("1\n", "")
