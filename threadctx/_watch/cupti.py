"""Finds NVIDIA's CUPTI, or the simulator's, and subscribes the listener to it."""

from __future__ import annotations

import ctypes
import glob
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_char_p, c_size_t, c_void_p

from threadctx._driver import cuda_api
from threadctx._errors import ThreadCtxError
from threadctx._watch import listener

VARIABLE = "THREADCTX_CUPTI"
_OLDEST_CUDA = 11
_TAKEN = 39  # CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED
# Each is a callback's domain and id. In a late fork, only the simulator announces a cuInit.
_CONTEXT_MADE, _CUDA_STARTED, _INIT_CALLED = (3, 1), (3, 5), (1, 1)
# These tools attach only as CUDA starts, and would find their place taken.
_TOOL_VARIABLES = (
    "CUDA_INJECTION64_PATH",
    "KINETO_USE_DAEMON",
    "NSYS_PROFILING_SESSION_ID",
    "NV_COMPUTE_PROFILER_PERFWORKS_DIR",
)
WITHOUT_THE_PROFILER = "CUPTI serves one at a time. Run once without the profiler."


class CannotTrace(ThreadCtxError):
    """Says why, and then the remedy."""


class _SubscriberParameters(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("old_name", c_void_p),
        ("old_name_size", c_size_t),
    )


class Subscription:
    """Initialises nothing. A child that is forked before CUDA starts inherits it."""

    def __init__(self) -> None:
        for name in _TOOL_VARIABLES:
            if os.environ.get(name, "").lower() not in ("", "none"):
                raise CannotTrace(f"{name} announces a profiler, and {WITHOUT_THE_PROFILER}")
        version, simulated = cuda_api.describe_driver()
        self._cupti, self._handle = _open(int(version.partition(".")[0]), simulated), c_void_p()
        self._subscribe()
        for domain, callback in [_CONTEXT_MADE, _CUDA_STARTED] + [_INIT_CALLED] * simulated:
            if code := self._cupti.cuptiEnableCallback(1, self._handle, domain, callback):
                self.cancel()
                raise self._failure("cuptiEnableCallback", code)

    def cancel(self) -> None:
        if not cuda_api.forked_late():  # in a late fork, CUPTI's locks may never be released
            self._cupti.cuptiUnsubscribe(self._handle)

    def _subscribe(self) -> None:
        cupti, rival = self._cupti, ctypes.create_string_buffer(64)
        arguments = byref(self._handle), c_void_p(listener.CALLBACK), cupti.cuptiGetDeviceId
        if hasattr(cupti, "cuptiSubscribe_v2"):  # from CUDA 13, it names the other subscriber
            size = ctypes.sizeof(_SubscriberParameters)
            names = _SubscriberParameters(size, b"threadctx watch", ctypes.addressof(rival), 64)
            code = cupti.cuptiSubscribe_v2(*arguments, byref(names))
        else:
            code = cupti.cuptiSubscribe(*arguments)
        if code == _TAKEN:
            name = f" ({os.fsdecode(rival.value)})" if rival.value else ""
            raise CannotTrace(f"a profiler{name} has subscribed, and {WITHOUT_THE_PROFILER}")
        if code:
            raise self._failure("cuptiSubscribe", code)

    def _failure(self, call: str, code: int) -> CannotTrace:
        return CannotTrace(
            f"{call} of {self._cupti._name} failed with error {code}. Set {VARIABLE} to the path "
            "of a libcupti that suits this driver and GPU."
        )


def _open(major: int, simulated: bool) -> ctypes.CDLL:
    chosen = os.environ.get(VARIABLE, "").strip()
    if chosen.lower() == "none":
        raise CannotTrace(f"{VARIABLE} is 'none'. Unset it to trace.")
    if chosen:
        try:
            return _load(os.path.expanduser(chosen))
        except (OSError, AttributeError) as error:
            raise CannotTrace(
                f"{VARIABLE} names no CUPTI ({error}). Give the path of libcupti.so, or unset it."
            ) from None
    if simulated:
        return _load("libcuda.so.1")
    for path in candidates(major):
        with suppress(OSError, AttributeError):
            return _load(path)
    raise CannotTrace(
        f"CUPTI was not found. Run `pip install 'threadctx[watch-cu{13 if major > 12 else 12}]'`, "
        f"or set {VARIABLE} to the path of the CUDA toolkit's libcupti.so."
    )


def _load(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    library["cuptiGetDeviceId"]  # fails for any other library
    return library


def candidates(driver_major: int) -> Iterator[str]:
    """Best first. A profiler that comes later must find the copy that it was built with."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        yield from re.findall(r" (/.*/libcupti[^/\n]*\.so[.0-9]*)$", maps.read(), re.MULTILINE)[:1]
    majors = range(driver_major, _OLDEST_CUDA - 1, -1)  # a driver cannot serve a newer CUPTI

    def within(roots: list[str], *folders: str) -> Iterator[str]:
        for major in majors:
            for root in roots:
                for folder in folders:
                    pattern = os.path.join(glob.escape(root), folder, f"libcupti.so.{major}*")
                    yield from sorted(glob.glob(pattern))

    yield from within([os.fspath(entry) for entry in sys.path], "nvidia/*/lib")
    yield from within([sys.prefix], "lib")  # conda's
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    yield from within([root for root in toolkits if root], "lib64", "extras/CUPTI/lib64")
    yield from (f"libcupti.so.{major}" for major in majors)
