"""Starting the driver, and its calls for devices and contexts. A context's handle is an integer."""

from cpython.number cimport PyNumber_Index
from cpython.ref cimport PyObject
from libc.stdint cimport uintptr_t

from time import monotonic_ns

from threadctx import _errors as errors

cdef extern from "loader.h" nogil:
    Driver *tc_driver()
    const char *tc_load()
    bint tc_attach()
    CUresult tc_initialize()
    bint tc_forked_late()
    bint tc_is_a_fork()
    bint tc_is_mapped(uintptr_t address)

cdef extern from "Python.h":
    PyObject *PyEval_GetFrame "(PyObject *)PyEval_GetFrame"()

api = tc_driver()

cdef dict retained = {}  # device index -> handle; never released
started_at = []  # the line for which threadctx started CUDA, if it did
starters = []  # with a watch, a function that says what started CUDA, if it saw that
asked_at = {}  # device index -> when threadctx was first asked for that GPU, for watch()


cdef int raise_error(CUresult result, const char *call) except -1:
    cdef const char *text = NULL
    if api.forked_late:
        raise errors.fork_error()
    api.cuGetErrorString(result, &text)
    description = text.decode() if text else "unknown error"
    raise errors.driver_error(result, error_name(result), description, call.decode())


def error_name(int code):
    cdef const char *name = NULL
    api.cuGetErrorName(<CUresult>code, &name)
    return name.decode() if name else "CUDA_ERROR_UNKNOWN"


cdef int ensure_loaded() except -1:
    cdef const char *reason
    with nogil:
        reason = tc_load()
    if reason:
        raise errors.no_driver_error(reason.decode(errors="replace"))
    return 0


cdef list callers_line():
    cdef PyObject *innermost = PyEval_GetFrame()
    frame = <object>innermost if innermost != NULL else None
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("threadctx."):
        frame = frame.f_back
    return [] if frame is None else [f"{frame.f_code.co_filename}, line {frame.f_lineno}"]


cdef int ensure_ready() except -1:
    cdef CUresult result
    if api.ready:
        return 0
    ensure_loaded()
    if not initialized_here():
        started_at[:] = callers_line()
    with nogil:
        result = tc_initialize()
    if result == CUDA_ERROR_NOT_INITIALIZED and tc_is_a_fork():
        raise errors.fork_error()
    if result == CUDA_ERROR_STUB_LIBRARY:
        raise errors.no_driver_error("libcuda.so.1 is the toolkit's stub, which is for linking")
    if result == CUDA_ERROR_NO_DEVICE or result == CUDA_ERROR_INVALID_DEVICE:
        raise errors.device_error("CUDA found no usable GPU", [])
    return check(result, "cuInit")


cdef CUdevice device_number(object index) except -1:
    cdef int count = 0
    if isinstance(index, bool) or not hasattr(index, "__index__") or index < 0:
        raise errors.DeviceError(
            f"{index!r} is not a device number. Pass 0 or more; gpu_context() also takes names."
        )
    ensure_ready()
    check(api.cuDeviceGetCount(&count), "cuDeviceGetCount")
    if index >= count:
        raise errors.device_error(f"There is no GPU number {index}", query_devices())
    return index


cdef CUresult push_if_alive(CUcontext context) noexcept nogil:
    # The driver accepts a destroyed context here, and then corrupts the heap.
    cdef unsigned long long serial
    cdef CUresult result = identify(context, &serial)
    return result if result != CUDA_SUCCESS else api.cuCtxPushCurrent(context)


cdef CUcontext retain_primary(object index) except NULL:
    cdef CUdevice device = device_number(index)
    cdef CUcontext context = <CUcontext><uintptr_t>retained.get(device, 0)
    cdef unsigned long long serial
    cdef CUresult result
    # If another library has reset the device, retaining it again revives the context.
    if context == NULL or identify(context, &serial) != CUDA_SUCCESS:
        note_asked(device)
        with nogil:
            result = api.cuDevicePrimaryCtxRetain(&context, device)
        check(result, "cuDevicePrimaryCtxRetain")
        retained[device] = <uintptr_t>context
    return context


cdef CUcontext peek() except? NULL:
    """The thread's context, or NULL. Neither opens nor initialises the driver."""
    cdef CUcontext context = NULL
    if not tc_attach():
        return NULL
    cdef CUresult result = api.cuCtxGetCurrent(&context)
    if result == CUDA_ERROR_NOT_INITIALIZED or result == CUDA_ERROR_STUB_LIBRARY:
        return NULL
    check(result, "cuCtxGetCurrent")
    return context


cdef CUdevice device_of(CUcontext context) except -1:
    cdef CUdevice device = 0
    push(context)
    cdef CUresult result = api.cuCtxGetDevice(&device)
    pop_anyhow()
    check(result, "cuCtxGetDevice")
    return device


cpdef object life_of(size_t context):
    """A number that changes when a context is reset, or None if it cannot be used now."""
    cdef unsigned long long serial
    return serial if api.ready and identify(<CUcontext>context, &serial) == CUDA_SUCCESS else None


def owner_of(CUdeviceptr address):
    """The context that has memory at this address, or None."""
    cdef CUcontext context = NULL
    result = api.cuPointerGetAttribute(&context, CU_POINTER_ATTRIBUTE_CONTEXT, address)
    return <uintptr_t>context or None if result == CUDA_SUCCESS else None


def context_status(uintptr_t context, bint query, bint wait):
    """The error code that every call in the context gives, or 0.

    It sees the errors that some call has reported. `query` finds newer ones too, but invalidates
    another thread's capture. `wait` also finds those of work that is still running.
    """
    cdef CUevent event
    cdef CUresult result = push_if_alive(<CUcontext>context)
    if result != CUDA_SUCCESS:
        return result
    if wait:
        with nogil:
            result = api.cuCtxSynchronize()
    elif query:
        result = api.cuStreamQuery(NULL)
    if result not in errors.STICKY:
        result = api.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) or api.cuEventDestroy(event)
    pop_anyhow()
    return result


class Handle(int):
    """A context's handle, which `gpu_context` can tell from a GPU's number."""

    __slots__ = ()

    def __reduce__(self):
        return int, (int(self),)


class Pushed:
    """A push that has been made. A `with` block on it pops on leaving."""

    def __init__(self, handle):
        self._unentered = [handle]

    def __enter__(self):
        if not self._unentered:
            raise errors.ScopeError("This push has been used. Call push_context for each block.")
        return self._unentered.pop()

    def __exit__(self, kind, error, traceback, /):
        if kind is None or peek() != NULL:  # the body's own error wins
            pop_context()


def set_device(n):
    """Make GPU `n`'s primary context current, as `cudaSetDevice` does. Initialises CUDA.

    It replaces the top of the thread's context stack, or pushes if the stack is empty.

    For example:

        driver.set_device(1)
    """
    set_current(retain_primary(n))


def get_device():
    """The current context's GPU number, or None on an unbound thread. Initialises nothing.

    For example:

        with gpu_context("cuda1"):
            assert driver.get_device() == 1
    """
    cdef CUdevice device = 0
    if peek() == NULL:
        return None
    check(api.cuCtxGetDevice(&device), "cuCtxGetDevice")
    return device


def primary_context(n):
    """The handle of GPU `n`'s primary context, which is never released. Initialises CUDA.

    For example:

        driver.push_context(driver.primary_context(1))
    """
    return Handle(<uintptr_t>retain_primary(n))


def push_context(handle):
    """Push a context onto this thread's stack. Initialises CUDA.

    In a `with` statement, it is popped on leaving. For example:

        with driver.push_context(driver.primary_context(1)):
            launch()
    """
    address = PyNumber_Index(handle) if hasattr(handle, "__index__") else 0
    ensure_ready()
    if not 0 < address < 2**64 or not tc_is_mapped(address):
        raise errors.DriverError(
            f"{handle!r} is not a context handle. Pass the integer that primary_context(n) or "
            "current_context() gives.",
            CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE", "cuCtxPushCurrent",
        )
    check(push_if_alive(<CUcontext><uintptr_t>address), "cuCtxPushCurrent")
    return Pushed(Handle(address))


def pop_context():
    """Pop this thread's current context and return its handle. Initialises nothing.

    For example:

        handle = driver.pop_context()
    """
    cdef CUcontext context = NULL
    require_context("pop")
    check(api.cuCtxPopCurrent(&context), "cuCtxPopCurrent")
    return Handle(<uintptr_t>context)


def current_context():
    """The current context's handle, or None on an unbound thread. Initialises nothing.

    For example:

        is_bound = driver.current_context() is not None
    """
    return Handle(<uintptr_t>peek()) or None


def synchronize():
    """Wait, without the GIL, for all work in the current context. Initialises nothing.

    For example:

        with gpu_context("cuda1"):
            driver.synchronize()
    """
    cdef CUresult result
    require_context("synchronize")
    with nogil:
        result = api.cuCtxSynchronize()
    check(result, "cuCtxSynchronize")


def require_context(action):
    if peek() == NULL:
        raise errors.fork_error() if forked_late() else errors.no_context_error(action)


def note_asked(device):
    asked_at.setdefault(device, monotonic_ns())


def initialize():
    ensure_ready()


def initialize_quietly():
    """Makes the driver read its environment variables. A later call reports any failure."""
    if tc_load() == NULL:
        tc_initialize()


def initialized_here():
    """Whether anything has initialised CUDA in this very process."""
    cdef CUcontext context
    return tc_attach() and api.cuCtxGetCurrent(&context) == CUDA_SUCCESS


def forked_late():
    """Whether CUDA was initialised before a fork that led to this process."""
    cdef bint late
    tc_attach()
    with nogil:
        late = tc_forked_late()
    return late


def describe_driver():
    """The driver's CUDA version, and whether it is the simulator. Initialises nothing."""
    cdef int version = 0
    ensure_loaded()
    cdef CUresult result = api.cuDriverGetVersion(&version)
    if result == CUDA_ERROR_STUB_LIBRARY:
        ensure_ready()  # raises an error that names the stub
    check(result, "cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}", bool(api.simulated)


def primary_is_active(n):
    """Whether GPU `n` has a primary context. Creates none."""
    cdef unsigned flags = 0
    cdef int active = 0
    cdef CUdevice device = device_number(n)
    check(api.cuDevicePrimaryCtxGetState(device, &flags, &active), "cuDevicePrimaryCtxGetState")
    return bool(active)


def set_primary_schedule(n, unsigned schedule):
    """Change how threads wait for GPU `n`. Does nothing on drivers that cannot."""
    cdef unsigned flags = 0
    cdef int active = 0
    cdef CUdevice device = device_number(n)
    check(api.cuDevicePrimaryCtxGetState(device, &flags, &active), "cuDevicePrimaryCtxGetState")
    if active and api.cuDevicePrimaryCtxSetFlags != NULL:
        flags = flags & ~CU_CTX_SCHED_MASK | schedule
        check(api.cuDevicePrimaryCtxSetFlags(device, flags), "cuDevicePrimaryCtxSetFlags")


cdef str device_uuid(CUdevice device):
    cdef char gpu[16]
    cdef char instance[16]
    check(api.cuDeviceGetUuid(gpu, device), "cuDeviceGetUuid")
    prefix, raw = "GPU", gpu[:16]
    # The two versions differ only for a MIG instance: the older one names its parent.
    if api.cuDeviceGetUuid_v2 != NULL:
        check(api.cuDeviceGetUuid_v2(instance, device), "cuDeviceGetUuid_v2")
        if instance[:16] != raw:
            prefix, raw = "MIG", instance[:16]
    digits = raw.hex()
    return "-".join([prefix, digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]])


def query_devices():
    """One (index, name, UUID, PCI bus id, bytes) for each visible GPU. Initialises CUDA."""
    cdef int count = 0
    cdef char name[256]
    cdef char bus[32]
    cdef size_t memory = 0
    ensure_ready()
    check(api.cuDeviceGetCount(&count), "cuDeviceGetCount")
    rows = []
    for device in range(count):
        check(api.cuDeviceGetName(name, sizeof(name), device), "cuDeviceGetName")
        check(api.cuDeviceGetPCIBusId(bus, sizeof(bus), device), "cuDeviceGetPCIBusId")
        check(api.cuDeviceTotalMem(&memory, device), "cuDeviceTotalMem")
        rows.append((device, name.decode(), device_uuid(device), bus.decode(), memory))
    return rows
