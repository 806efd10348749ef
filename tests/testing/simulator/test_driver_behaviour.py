"""One suite for the real driver and the simulator, so that the simulator cannot drift."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_ulonglong, c_void_p

import pytest
from support import cuda, in_fork, on_thread, program

from threadctx import devices

pytestmark = pytest.mark.any_gpu


def test_a_new_thread_has_no_context():
    cuda.push(cuda.primary(0))
    assert on_thread(lambda: (cuda.current(), cuda.try_alloc())) == (None, 201)


def test_set_current_replaces_the_top_or_pushes():
    first, second = cuda.primary(0), cuda.private()
    cuda.ok("cuCtxSetCurrent", c_void_p(first))
    assert cuda.stack() == [first]
    cuda.push(first)
    cuda.ok("cuCtxSetCurrent", c_void_p(second))
    assert cuda.stack() == [first, second]


def test_set_current_to_null_pops_one_entry():
    context = cuda.primary(0)
    cuda.push(context)
    cuda.push(context)
    for depth in (1, 0, 0):
        cuda.ok("cuCtxSetCurrent", None)
        assert len(cuda.stack()) == depth


def test_memory_belongs_to_the_current_context():
    for context in (cuda.primary(0), cuda.private()):
        cuda.push(context)
        address = cuda.alloc()
        assert (cuda.context_of(address), cuda.device_of(address)) == (context, 0)
        assert cuda.pop() == context


def test_bad_arguments():
    cuda.init()
    assert cuda.call("cuCtxPopCurrent_v2", None) == 201
    assert cuda.call("cuCtxPushCurrent_v2", None) == 1
    assert cuda.call("cuDeviceGet", byref(c_int()), 99) == 101


def test_retaining_does_not_make_current():
    cuda.primary(0)
    assert cuda.has_primary(0)
    assert cuda.current() is None


def test_the_last_release_resets_the_primary_context():
    cuda.primary(0)
    cuda.ok("cuDevicePrimaryCtxRelease_v2", 0)
    assert not cuda.has_primary(0)


def test_a_reset_primary_context_keeps_its_handle():
    context = cuda.primary(0)
    cuda.ok("cuDevicePrimaryCtxReset_v2", 0)
    assert cuda.call("cuCtxGetId", c_void_p(context), byref(c_ulonglong())) == 709
    assert cuda.primary(0) == context
    assert cuda.call("cuCtxGetId", c_void_p(context), byref(c_ulonglong())) == 0


def test_only_the_newer_call_changes_an_active_contexts_flags():
    cuda.primary(0)
    assert cuda.call("cuDevicePrimaryCtxSetFlags", 0, 4) == 708
    assert cuda.call("cuDevicePrimaryCtxSetFlags_v2", 0, 4) == 0


def test_a_context_destroyed_by_another_thread_stays_current():
    context = cuda.private()
    cuda.push(context)
    on_thread(cuda.destroy, context)
    assert (cuda.current(), cuda.try_alloc()) == (context, 709)
    assert cuda.call("cuCtxGetId", c_void_p(context), byref(c_ulonglong())) == 709
    assert cuda.pop() == context


def test_a_stream_carries_its_own_context():
    cuda.push(cuda.primary(0))
    address, stream = c_void_p(cuda.alloc()), c_void_p(cuda.get("cuStreamCreate", 1))
    cuda.pop()
    host = ctypes.create_string_buffer(64)
    assert cuda.call("cuMemcpyDtoHAsync_v2", host, address, c_size_t(64), stream) == 0
    assert cuda.call("cuMemcpyDtoH_v2", host, address, c_size_t(64)) == 201


def test_an_event_is_recorded_only_in_its_own_context():
    cuda.push(cuda.primary(0))
    event, stream = c_void_p(cuda.get("cuEventCreate", 2)), c_void_p(cuda.get("cuStreamCreate", 1))
    cuda.push(cuda.private())
    assert cuda.call("cuEventRecord", event, stream) == 0
    assert cuda.call("cuEventRecord", event, None) == 400


def test_get_current_initialises_nothing():
    assert cuda.call("cuCtxGetCurrent", byref(c_void_p())) == 3
    assert in_fork(lambda: cuda.call("cuInit", 0)) == 0
    cuda.init()
    assert cuda.call("cuCtxGetCurrent", byref(c_void_p())) == 0


def test_a_fork_after_asking_the_version_can_use_cuda():
    assert cuda.get("cuDriverGetVersion", kind=c_int) >= 11000
    assert in_fork(lambda: (cuda.push(cuda.primary(0)), cuda.try_alloc())[1]) == 0


def test_a_fork_after_init_cannot():
    cuda.init()
    assert in_fork(
        lambda: [
            cuda.call("cuInit", 0),
            cuda.call("cuDevicePrimaryCtxRetain", byref(c_void_p()), 0),
            cuda.call("cuCtxGetCurrent", byref(c_void_p())),
        ]
    ) == [3, 3, 3]


def test_a_new_interpreter_from_an_initialised_parent_can():
    cuda.primary(0)
    source = "from support import cuda; cuda.push(cuda.primary(0)); print(cuda.try_alloc())"
    assert program(source).stdout == "0\n"


def test_visible_devices_setting():
    uuid = devices()[0].uuid
    expected = {
        **dict.fromkeys(["", "-1", "x,0", "99,0", ",0", '"0"', "GPU-", uuid.lower()], 100),
        **dict.fromkeys(["0,0", f"{uuid},{uuid}"], 101),
        **dict.fromkeys(["0", " 0", "0x", "0;1", "0,x", "0,-1", uuid, uuid[:8], uuid.upper()], 0),
    }

    def init_code(setting):
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": setting}
        return int(
            program("from support import cuda; print(cuda.call('cuInit', 0))", env=env).stdout
        )

    with ThreadPoolExecutor(4) as pool:
        assert dict(zip(expected, pool.map(init_code, expected))) == expected
