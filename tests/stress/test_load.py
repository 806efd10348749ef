import ctypes
import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cuda

from threadctx import bind_thread, capture, driver, gpu_context
from threadctx._scope import entries

SPARE_BLOCKS = 2500  # a quarter of the smallest load
SPARE_BYTES = 8 << 20


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo`, with names for the fields that count bytes in use."""

    _fields_ = [
        ("first", ctypes.c_int * 4),
        ("mapped", ctypes.c_int),
        ("middle", ctypes.c_int * 2),
        ("in_heaps", ctypes.c_int),
        ("last", ctypes.c_int * 2),
    ]


mallinfo = ctypes.CFUNCTYPE(MallocInfo)(("mallinfo", ctypes.CDLL(None)))


def allocated():
    """Python's live blocks, and malloc's bytes in use. The sanitized build counts neither.

    The resident size would not do: on free-threaded Python it moves by several MB as any threads
    come and go, and more with huge pages.
    """
    gc.collect()
    info = mallinfo()
    return sys.getallocatedblocks(), info.mapped + info.in_heaps


def assert_memory_is_flat(load, scale):
    """A tenth of the load settles the allocators first."""
    load(0.1)
    blocks_before, bytes_before = allocated()
    load(scale)
    blocks_after, bytes_after = allocated()
    assert blocks_after - blocks_before < SPARE_BLOCKS
    assert bytes_after - bytes_before < SPARE_BYTES


@pytest.mark.simulated_gpus(4)
def test_64_threads_and_a_million_entries(scale):
    bindings = [gpu_context(gpu) for gpu in range(4)]
    handles = [binding.handle for binding in bindings]
    current = driver.current_context

    def work(seed, entries):
        choices = random.Random(seed).choices(range(4), k=100)
        wrong = 0
        for _ in range(entries // 200 + 1):
            for gpu in choices:
                with bindings[gpu]:
                    with gpu_context(3 - gpu):
                        wrong += current() != handles[3 - gpu]
                    wrong += current() != handles[gpu]
        return wrong, cuda.stack()

    def load(share):
        results = pool.map(work, range(64), [int(1_000_000 * share) // 64] * 64)
        assert list(results) == [(0, [])] * 64

    with ThreadPoolExecutor(64) as pool:
        together = threading.Barrier(64, timeout=120)
        list(pool.map(lambda _: together.wait(), range(64)))
        assert_memory_is_flat(load, scale)


@pytest.mark.any_gpu
def test_ten_thousand_short_lived_bound_threads(scale):
    handle, right = driver.primary_context(0), []

    def work():
        bind_thread(0)
        right.append(cuda.current() == handle)

    def load(share):
        for _ in range(int(1000 * share)):
            threads = [threading.Thread(target=work) for _ in range(10)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            assert right == [True] * 10
            right.clear()

    assert_memory_is_flat(load, scale)
    assert entries.bound_threads() == {}


@pytest.mark.any_gpu
def test_a_thousand_nested_scopes(scale):
    cuda.push(cuda.private())
    bindings = [capture(), gpu_context(0)]
    cuda.pop()

    def load(share):
        path = random.Random(0).choices(bindings, k=int(1000 * share))
        for _ in range(100):
            for binding in path:
                binding.__enter__()
            for binding in reversed(path):
                assert cuda.current() == binding.handle
                binding.__exit__(None, None, None)
        assert cuda.stack() == []

    assert_memory_is_flat(load, scale)
