"""What CuPy's adapter needs of Python. ../differential/ has the tests with CuPy itself."""

import gc
import os
import threading

import pytest
from support import on_thread, program

from threadctx._libraries.cupy import _thread_locals


@pytest.mark.fresh_process
def test_a_threads_locals_are_found_in_a_frozen_heap():
    used, unused = threading.local(), threading.local()
    gc.freeze()
    found = on_thread(lambda: (vars(used), _thread_locals())[1])
    gc.unfreeze()
    assert used in found and unused not in found


@pytest.mark.real_gpu
@pytest.mark.parametrize("settings", [{}, {"CUDA_VISIBLE_DEVICES": ""}], ids=["a GPU", "no GPU"])
def test_asking_for_its_streams_starts_nothing_and_needs_no_gpu(settings):
    source = """
        import cupy, threadctx
        from threadctx._scope import registry

        assert (registry.current_streams(), threadctx.cuda_initialized()) == ([], False)
        if cupy.cuda.is_available():
            with cupy.cuda.Stream() as stream:
                assert [each.handle for each in registry.current_streams()] == [stream.ptr]
        print(registry.current_streams())
    """
    assert program(source, env=os.environ | settings).stdout == "[]\n"
