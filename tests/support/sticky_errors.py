"""Leaves the current context as a kernel's illegal memory access does."""

import ctypes

from support import cuda
from threadctx.testing import inject_error

ILLEGAL_ADDRESS = 700
_STRAY_WRITE = b"""
.version 6.4
.target sm_75
.address_size 64
.visible .entry stray() {
    .reg .b64 address;
    .reg .b32 value;
    mov.u64 address, 8;
    mov.u32 value, 1;
    st.global.u32 [address], value;
    ret;
}
"""
_for_good = []


def cause_sticky_error():
    if hasattr(cuda.library(), "threadctx_sim_inject"):
        for call in ("cuMemAlloc", "cuEventCreate", "cuStreamQuery", "cuCtxSynchronize"):
            _for_good.append(inject_error(call, ILLEGAL_ADDRESS, times=1 << 30))
            _for_good[-1].__enter__()
    else:
        module = ctypes.c_void_p(cuda.get("cuModuleLoadData", _STRAY_WRITE))
        kernel = ctypes.c_void_p(cuda.get("cuModuleGetFunction", module, b"stray"))
        cuda.ok("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
    assert cuda.call("cuCtxSynchronize") == ILLEGAL_ADDRESS


def look_up(index, waits=True):
    """An index above 9 sets off a device-side assert."""
    import torch

    value = torch.arange(10, device="cuda")[torch.tensor([index], device="cuda")]
    return value.item() if waits else None
