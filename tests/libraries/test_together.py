"""PyTorch, CuPy and Numba do not run on the simulator."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_void_p, pointer

import numpy as np
import pytest
from support import cuda, on_thread

import threadctx
from threadctx import GpuThreadPoolExecutor, driver, gpu_context

pytestmark = pytest.mark.real_gpu


def test_device_objects_are_targets():
    import cupy
    import torch

    for target in (torch.device("cuda"), torch.device("cuda", 0), torch.cuda.device(0)):
        assert gpu_context(target).device == 0
    assert gpu_context(torch.device("cpu")).device is None
    assert not threadctx.cuda_initialized()
    assert on_thread(gpu_context(cupy.cuda.Device(0))(driver.get_device)) == 0
    with pytest.raises(threadctx.DeviceError):
        gpu_context(torch.device("meta"))


@pytest.mark.no_leaked_context
@pytest.mark.parametrize("library", ["torch", "cupy", "numba.cuda"])
def test_a_library_first_imported_inside_a_scope(library):
    def allocate():
        module = importlib.import_module(library)
        array = {
            "torch": lambda: module.ones(4, device="cuda"),
            "cupy": lambda: module.ones(4),
            "numba.cuda": lambda: module.to_device(np.ones(4)),
        }[library]()
        return cuda.context_of(array.__cuda_array_interface__["data"][0])

    with gpu_context(0) as binding:
        assert allocate() == binding.handle
    assert on_thread(lambda: (binding(allocate)(), cuda.stack())) == (binding.handle, [])


def test_numbas_select_device_does_not_outlast_the_scope():
    import warnings

    from numba import cuda as numba_cuda

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", threadctx.StackRepairedWarning)
        with gpu_context(0):
            numba_cuda.select_device(0)
    assert cuda.stack() == []


def test_torch_does_not_evict_a_private_context():
    import torch

    torch.ones(1, device="cuda")
    cuda.push(context := cuda.private())
    assert on_thread(threadctx.capture()(cuda.current)) == context


def test_a_kernel_launches_as_a_workers_first_gpu_call():
    import cupy

    source = 'extern "C" __global__ void bump(int *x) { *x += 1; }'
    kernel, counter = cupy.RawKernel(source, "bump"), cupy.zeros(1, "int32")
    function = c_void_p(kernel.kernel.ptr)
    arguments = pointer(pointer(c_void_p(counter.data.ptr)))

    def launch():
        return cuda.call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)

    assert on_thread(launch) == 201
    with ThreadPoolExecutor(1, initializer=threadctx.make_initializer()) as pool:
        assert pool.submit(launch).result() == 0
    assert counter.get() == 1


@pytest.mark.pycuda
@pytest.mark.parametrize("order", [1, -1])
def test_four_libraries_change_one_array(order, monkeypatch):
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # numba-cuda 0.30 on NumPy 2.5
    import cupy
    import pycuda.driver
    import pycuda.gpuarray
    import torch
    from numba import cuda as numba_cuda

    @numba_cuda.jit
    def add_with_numba(array):
        array[numba_cuda.threadIdx.x] += 100

    def add_with_pycuda(array):
        view = pycuda.gpuarray.GPUArray(8, "float32", gpudata=array.data.ptr)
        view += np.float32(1000)

    starts = [
        lambda: torch.ones(1, device="cuda"),
        lambda: cupy.ones(1),
        lambda: numba_cuda.to_device(np.ones(1)),
        lambda: (pycuda.driver.init(), pycuda.driver.mem_alloc(8).free()),
    ]
    changes = [
        lambda array: torch.as_tensor(array, device="cuda").add_(1),
        lambda array: array.__iadd__(10),
        lambda array: add_with_numba[1, 8](array),
        add_with_pycuda,
    ]

    def work():
        for start in starts[::order]:
            start()
        array = cupy.zeros(8, "float32")
        for change in changes[::order]:
            change(array)
        return array

    with GpuThreadPoolExecutor(1, devices=["cuda0"]) as pool:
        array = pool.submit(work).result()
    assert (array + 0).get().tolist() == [1111] * 8


@pytest.mark.parametrize("private_streams", [False, True])
def test_a_thousand_tasks_leave_memory_flat(private_streams):
    import cupy
    import torch

    def work(number):
        arrays = cupy.ones(1 << 20, "float32"), torch.ones(1 << 20, device="cuda")
        if number % 3 == 0:
            raise KeyError(len(arrays))

    def reserved_after(tasks):
        for start in range(0, tasks, 4):
            futures = [pool.submit(work, start + n) for n in range(4)]
            assert any([future.exception() for future in futures])  # noqa: C419
        return cupy.get_default_memory_pool().total_bytes() + torch.cuda.memory_reserved()

    with GpuThreadPoolExecutor(4, devices=[0], private_streams=private_streams) as pool:
        at_first = reserved_after(100)
        assert reserved_after(1000) - at_first < 160 << 20  # they allocate 8,000 MB in all
