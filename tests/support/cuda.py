"""The driver through ctypes: a witness that shares no code with the product."""

import ctypes
import functools
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    return getattr(library(), name)(*arguments)


def ok(name, *arguments):
    code = call(name, *arguments)
    assert code == 0, f"{name} gave {code}"


def get(name, *arguments, kind=c_void_p):
    """For calls whose first argument receives the result."""
    result = kind()
    ok(name, byref(result), *arguments)
    return result.value


def init():
    ok("cuInit", 0)


def current():
    context = c_void_p()
    call("cuCtxGetCurrent", byref(context))
    return context.value


def push(context):
    ok("cuCtxPushCurrent_v2", c_void_p(context))


def pop():
    return get("cuCtxPopCurrent_v2")


def stack():
    """Bottom first."""
    contexts = []
    while current():
        contexts.insert(0, pop())
    for context in contexts:
        push(context)
    return contexts


def primary(device):
    init()
    return get("cuDevicePrimaryCtxRetain", device)


def private(device=0):
    """A new context, which is not left current."""
    init()
    get("cuCtxCreate_v2", 0, device)
    return pop()


def destroy(context):
    ok("cuCtxDestroy_v2", c_void_p(context))


def has_primary(device):
    active = c_int()
    ok("cuDevicePrimaryCtxGetState", device, byref(c_uint()), byref(active))
    return bool(active.value)


def try_alloc():
    return call("cuMemAlloc_v2", byref(c_void_p()), c_size_t(64))


def alloc(size=64):
    return get("cuMemAlloc_v2", c_size_t(size))


def context_of(address):
    return get("cuPointerGetAttribute", 1, c_void_p(address))


def device_of(address):
    return get("cuPointerGetAttribute", 9, c_void_p(address), kind=c_int)


def free_memory():
    return get("cuMemGetInfo_v2", byref(c_size_t()), kind=c_size_t)


def uuid():
    """Of the current context's GPU."""
    raw = ctypes.create_string_buffer(16)
    ok("cuDeviceGetUuid", raw, get("cuCtxGetDevice", kind=c_int))
    digits = raw.raw.hex()
    return "-".join(["GPU", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])
