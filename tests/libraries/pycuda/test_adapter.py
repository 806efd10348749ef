import contextlib
import gc
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import cuda, on_thread, program

import threadctx
from threadctx import GpuThreadPoolExecutor, capture, gpu_context

pytestmark = pytest.mark.pycuda

KERNEL = "__global__ void twice(float *x) { x[threadIdx.x] *= 2; }"


@pytest.fixture
def pycuda():
    import pycuda.driver

    pycuda.driver.init()
    return pycuda.driver


@contextlib.contextmanager
def parents_context(pycuda, kind):
    if kind == "primary":
        context = pycuda.Device(0).retain_primary_context()
        context.push()
    else:
        context = pycuda.Device(0).make_context()
    try:
        yield context
    finally:
        context.pop()


def allocation_context(pycuda):
    return cuda.context_of(int(memory := pycuda.mem_alloc(64))), memory.free()


PRELUDE = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
import pycuda.driver as cuda
from threadctx import *
cuda.init()
context = cuda.Device(0).retain_primary_context()
"""
ENDINGS = {
    "pool": """
with ThreadPoolExecutor(2, initializer=make_initializer(context)) as pool:
    pool.submit(lambda: cuda.mem_alloc(64).free()).result()
time.sleep(0.3)
""",
    "exception": """
def work():
    try:
        with gpu_context(context), gpu_context(0), gpu_context(context):
            raise KeyError
    except KeyError:
        pass
threading.Thread(target=work).start()
work()
""",
    "main thread": "bind_thread(context); memory = cuda.mem_alloc(64)",
    "main thread after autoinit": "import pycuda.autoinit; bind_thread(0)",
    "a task on the main thread after autoinit": """
import pycuda.autoprimaryctx
from threadctx._scope.calls import run_task
run_task(gpu_context(0), int, ())
""",
    "forked child": """
import os, sys, warnings
warnings.filterwarnings("ignore", ".*multi-threaded")  # the real driver has threads
with gpu_context(0), gpu_context(context):
    held = cuda.mem_alloc(64), cuda.Stream(), cuda.pagelocked_empty(4, "int8")
    if (child := os.fork()) == 0:
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    cuda.mem_alloc(64)
""",
    "leak": "threading.Thread(target=lambda: (bind_thread(0), context.push())).start()",
    "daemon": """
class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # the daemon wakes while Python finalises, and is killed
bound = threading.Event()
def work():
    bind_thread(context)
    bound.set()
    while True:
        time.sleep(0.001)
threading.Thread(target=work, daemon=True).start()
bound.wait()
import sys
sys.slow = SlowExit()
""",
}


@pytest.mark.any_gpu
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_process_exits_cleanly(ending):
    assert program(PRELUDE + ENDINGS[ending]).stderr == ""


@pytest.mark.simulated_gpus(1)
@pytest.mark.parametrize("ending", ["pool", "daemon"])
def test_it_aborts_without_the_cure(ending):
    uncured = "make_initializer = lambda c: c.push; bind_thread = lambda c: c.push()\n"
    assert "stack was not empty" in program(PRELUDE + uncured + ENDINGS[ending], status=-6).stderr


@pytest.mark.any_gpu
@pytest.mark.parametrize("kind", ["primary", "private"])
def test_workers_use_the_parents_buffer_and_kernel(pycuda, kind, real):
    from pycuda.compiler import SourceModule

    with parents_context(pycuda, kind) as context:
        buffer = pycuda.to_device(np.ones(32, "float32"))
        twice = SourceModule(KERNEL).get_function("twice") if real else None

        def work():
            assert hash(pycuda.Context.get_current()) == hash(context)
            if twice:
                twice(buffer, block=(32, 1, 1))
            return pycuda.from_device(buffer, 32, "float32")[0]

        with GpuThreadPoolExecutor(1) as pool:
            seen = [pool.submit(work).result(), on_thread(gpu_context(context)(work))]
        assert seen == ([2, 4] if real else [1, 1])
        buffer.free()
        twice = None


@pytest.mark.simulated_gpus(2)
@pytest.mark.no_leaked_context
@pytest.mark.parametrize("kind", ["primary", "private"])
def test_nesting_inside_pycudas_own_context(pycuda, kind):
    with parents_context(pycuda, kind) as context:
        with gpu_context(1):
            assert allocation_context(pycuda)[0] == cuda.primary(1)
            with gpu_context(0):
                assert allocation_context(pycuda)[0] == cuda.primary(0)
            assert allocation_context(pycuda)[0] == cuda.primary(1)
        assert (allocation_context(pycuda)[0], cuda.stack()) == (context.handle, [context.handle])


@pytest.mark.simulated_gpus(2)
@pytest.mark.filterwarnings("ignore::threadctx.StackRepairedWarning")
@pytest.mark.parametrize("outer", [None, "primary", "private"])
def test_pycudas_stack_is_repaired_too(pycuda, outer):
    other = pycuda.Device(1).retain_primary_context()
    with parents_context(pycuda, outer) if outer else contextlib.nullcontext() as context:
        before = cuda.current()
        for misdeed in (other.push, pycuda.Context.pop, lambda: cuda.push(other.handle)):
            with gpu_context(0):
                misdeed()
            current = pycuda.Context.get_current()
            assert (hash(current), cuda.current()) == (hash(context), before)


@pytest.mark.simulated_gpus(1)
def test_one_lasting_wrapper_the_users_until_it_is_detached(pycuda):
    @gpu_context(0)
    def wrapper():
        allocation_context(pycuda)
        return hash(pycuda.Context.get_current())

    with parents_context(pycuda, "primary") as context:
        threadctx.make_initializer("cuda0")
    assert on_thread(wrapper) == on_thread(wrapper) == hash(context)
    context.detach()
    cuda.pop()  # PyCUDA's detach leaves it pushed
    assert on_thread(wrapper) == wrapper() != hash(context)


@pytest.mark.any_gpu
def test_another_librarys_private_context(pycuda):
    cuda.push(context := cuda.private())
    assert on_thread(capture()(allocation_context), pycuda)[0] == context


@pytest.mark.any_gpu
def test_a_detached_context_is_an_error(pycuda):
    with parents_context(pycuda, "private") as context:
        binding = capture()
    context.detach()
    for enter in (binding.__enter__, lambda: gpu_context(context).__enter__()):
        with pytest.raises(threadctx.DriverError, match="destroyed"):
            enter()
    assert cuda.stack() == []


@pytest.mark.simulated_gpus(1)
def test_a_task_with_no_context_that_leaks_one(pycuda):
    context = pycuda.Device(0).retain_primary_context()
    with GpuThreadPoolExecutor(1) as pool:
        pool.submit(context.push).result()
        assert pool.submit(pycuda.Context.get_current).result() is None


@pytest.mark.any_gpu
def test_a_thousand_tasks_leave_no_memory_behind(pycuda):
    addresses = []

    def work(number):
        memory = pycuda.mem_alloc(4 << 20)
        addresses.append(int(memory))
        if number % 3 == 0:
            raise KeyError(number)

    with warnings.catch_warnings(record=True) as leaks:
        warnings.simplefilter("always")
        with GpuThreadPoolExecutor(4, devices=[0]) as pool:
            failures = sum(
                future.exception() is not None
                for future in [pool.submit(work, n) for n in range(1000)]
            )
        gc.collect()
    assert (failures, leaks) == (334, [])
    # Free memory would also count other processes, so ask about our own addresses.
    for address in set(addresses):
        with pytest.raises(AssertionError, match="gave 1"):
            cuda.context_of(address)


@pytest.mark.simulated_gpus(1)
def test_a_launch_on_the_simulator_is_refused(pycuda):
    with ThreadPoolExecutor(1, initializer=threadctx.make_initializer(0)) as pool:

        def launch():
            pycuda.module_from_buffer(KERNEL.encode()).get_function("twice")._launch_kernel(
                (1, 1, 1), (1, 1, 1), b"", 0, None
            )

        with pytest.raises(pycuda.Error, match="not supported by the threadctx simulator"):
            pool.submit(gpu_context(0)(launch)).result()


@pytest.mark.simulated_gpus(1)
def test_a_context_detached_under_an_idle_worker(pycuda):
    with GpuThreadPoolExecutor(1) as pool:
        with parents_context(pycuda, "private") as context:
            pool.submit(allocation_context, pycuda).result()
        context.detach()
        assert pool.submit(lambda: (pycuda.Context.get_current(), cuda.stack())).result() == (
            None,
            [],
        )


@pytest.mark.simulated_gpus(1)
def test_a_failed_task_keeps_its_frames_and_the_submitters(pycuda):
    def records():
        for text in "1x345":
            try:
                yield int(text)
            except ValueError as error:
                yield error

    def work(record):
        memory = pycuda.to_device(np.arange(3))
        if isinstance(record, Exception):
            raise record
        return int(memory)

    with GpuThreadPoolExecutor(1, devices=[0]) as pool:
        errors = [pool.submit(work, record).exception() for record in records()]
        assert [error is None for error in errors] == [True, False, True, True, True]
        frames = [frame for frame, _ in traceback.walk_tb(errors[1].__traceback__)]
        [memory] = [frame.f_locals["memory"] for frame in frames if frame.f_code is work.__code__]
        assert list(pool.submit(pycuda.from_device, memory, 3, int).result()) == [0, 1, 2]


@pytest.mark.simulated_gpus(2)
@pytest.mark.parametrize("dropped_in", ["cpu", "cuda0"])
def test_what_is_dropped_on_another_thread_is_freed(pycuda, dropped_in):
    @gpu_context(1)
    def make():
        host = pycuda.pagelocked_empty(64, "int8")
        return [pycuda.mem_alloc(64), host, pycuda.Stream(), pycuda.Event()]

    made = on_thread(make)
    addresses = int(made[0]), made[1].ctypes.data
    assert {cuda.device_of(address) for address in addresses} == {1}
    with warnings.catch_warnings(record=True) as leaks, gpu_context(dropped_in):
        warnings.simplefilter("always")
        before = cuda.stack(), hash(pycuda.Context.get_current())
        made.clear()
        assert (cuda.stack(), hash(pycuda.Context.get_current())) == before
        for address in addresses:
            with pytest.raises(AssertionError, match="gave 1"):
                cuda.context_of(address)
        assert live_streams(pycuda) == 1
        on_thread(gpu_context(1)(lambda: pycuda.Event() and None))
    assert (leaks, live_streams(pycuda)) == ([], 0)


def live_streams(pycuda):
    return sum(type(thing) is pycuda.Stream for thing in gc.get_objects())


@pytest.mark.any_gpu
@pytest.mark.parametrize("kind", ["DeviceMemoryPool", "PageLockedMemoryPool"])
@pytest.mark.parametrize(
    "ending", ["pass", "buffers.clear()", "del memory", "del buffers, memory", "memory.unload()"]
)
def test_a_memory_pool_and_its_buffers_may_end_anywhere(kind, ending):
    source = f"""
        import pycuda.tools, threadctx
        from support import cuda

        memory = threadctx.load_once(pycuda.tools.{kind})
        size = [64] if "Device" in "{kind}" else [(64,), "int8"]
        with threadctx.GpuThreadPoolExecutor(devices="all") as pool:
            buffers = list(pool.map(lambda _: memory().allocate(*size), range(8)))
        address = int(buffers[0]) if len(size) == 1 else buffers[0].ctypes.data
        {ending}
        try:
            cuda.context_of(address)
        except AssertionError:
            print("freed")
    """
    done = program(source)
    assert (done.stdout, done.stderr) == ("freed\n" * ("," in ending), "")
