"""The right CUDA context in every thread, task and child process."""

from threadctx import _old_names  # noqa: F401
from threadctx._errors import (
    DeviceError,
    DriverError,
    ForkError,
    NoContextError,
    NoDriverError,
    PoolFullError,
    ScopeError,
    StackRepairedWarning,
    ThreadCtxError,
)

try:
    from threadctx._scope.binding import bind_thread, capture, unbind_thread
    from threadctx._scope.scope import Binding, gpu_context
except ImportError as error:
    if not (error.name or "").startswith("threadctx."):
        raise
    raise ImportError(
        f"{__path__[0]} has no compiled modules for this Python. If it is a clone, it hides the "
        "installed package: start Python in another folder, or run `pip install -e .` there."
    ) from error

__version__ = "0.4.0"

__all__ = [
    "Binding",
    "Device",
    "DeviceError",
    "DriverError",
    "ForkError",
    "GpuProcessPoolExecutor",
    "GpuThreadPoolExecutor",
    "NoContextError",
    "NoDriverError",
    "PoolFullError",
    "ReplicaPool",
    "ScopeError",
    "StackRepairedWarning",
    "StrayContextError",
    "StrayContextWarning",
    "ThreadCtxError",
    "adapters",
    "bind_thread",
    "borrow_gpu",
    "capture",
    "child_env",
    "claim_gpu",
    "cuda_initialized",
    "current_stream",
    "devices",
    "driver",
    "failing_gpus",
    "gpu_context",
    "inherit",
    "inherit_in_threads",
    "load_once",
    "make_initializer",
    "report",
    "unbind_thread",
    "watch",
]

TYPE_CHECKING = False  # importing `typing` would take longer than importing this package
if TYPE_CHECKING:
    from threadctx import adapters, driver
    from threadctx._doctor.survey import report
    from threadctx._driver.devices import Device, devices
    from threadctx._executors.process_pool import GpuProcessPoolExecutor
    from threadctx._executors.thread_pool import GpuThreadPoolExecutor
    from threadctx._follow.inheritance import inherit, inherit_in_threads
    from threadctx._gpus.borrowing import borrow_gpu
    from threadctx._gpus.children import child_env, cuda_initialized
    from threadctx._gpus.claims import claim_gpu
    from threadctx._gpus.health import failing_gpus
    from threadctx._gpus.initializer import make_initializer
    from threadctx._loading.load_once import load_once
    from threadctx._scope.stream_scope import current_stream
    from threadctx._serving.replica_pool import ReplicaPool
    from threadctx._watch.strays import StrayContextError, StrayContextWarning
    from threadctx._watch.watching import watch
else:
    # These load on first use, to keep the import quick.
    _LAZY = {
        "Device": "_driver.devices",
        "GpuProcessPoolExecutor": "_executors.process_pool",
        "GpuThreadPoolExecutor": "_executors.thread_pool",
        "ReplicaPool": "_serving.replica_pool",
        "StrayContextError": "_watch.strays",
        "StrayContextWarning": "_watch.strays",
        "borrow_gpu": "_gpus.borrowing",
        "child_env": "_gpus.children",
        "claim_gpu": "_gpus.claims",
        "cuda_initialized": "_gpus.children",
        "current_stream": "_scope.stream_scope",
        "devices": "_driver.devices",
        "failing_gpus": "_gpus.health",
        "inherit": "_follow.inheritance",
        "inherit_in_threads": "_follow.inheritance",
        "load_once": "_loading.load_once",
        "make_initializer": "_gpus.initializer",
        "report": "_doctor.survey",
        "watch": "_watch.watching",
    }

    def __getattr__(name: str) -> object:
        if name in ("adapters", "driver"):
            return __import__(f"threadctx.{name}", fromlist=["__name__"])
        if name not in _LAZY:
            raise AttributeError(f"module 'threadctx' has no attribute {name!r}")
        module = __import__(f"threadctx.{_LAZY[name]}", fromlist=[name])
        value = globals()[name] = getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return sorted(__all__)


for _name in globals().keys() & {*__all__}:
    if _name != "Binding":  # a compiled class names its own
        globals()[_name].__module__ = __name__
