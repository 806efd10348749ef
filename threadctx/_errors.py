"""The errors, and the messages that the compiled core gives them."""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


class ThreadCtxError(Exception):
    """The base of every threadctx error. All of them can be pickled.

    For example:

        try:
            bind_thread("cuda1")
        except ThreadCtxError as error:
            sys.exit(str(error))
    """


class NoDriverError(ThreadCtxError):
    """The NVIDIA driver cannot be loaded.

    For example:

        try:
            gpus = devices()
        except NoDriverError:
            gpus = []
    """


class DeviceError(ThreadCtxError, ValueError):
    """A target names no visible GPU, or a loader left its model on another. Also a ValueError.

    For example, on a machine with two GPUs:

        bind_thread("cuda2")  # raises DeviceError
    """


class NoContextError(ThreadCtxError):
    """The thread has no CUDA context to capture, pop or synchronise.

    For example, on a new thread:

        capture()  # raises NoContextError
    """


class ForkError(ThreadCtxError):
    """The process was forked after CUDA had been initialised.

    For example:

        bind_thread("cuda0")
        if os.fork() == 0:
            bind_thread("cuda0")  # raises ForkError
    """


class ScopeError(ThreadCtxError):
    """A scope was left out of order, or on another thread, or cannot pause with its task.

    For example, with an undecorated generator that yields inside `with gpu_context("cuda0"):`:

        next(generator)
        with gpu_context("cuda1"):
            list(generator)  # raises ScopeError
    """


class PoolFullError(ThreadCtxError):
    """A serving pool has `max_waiting` calls waiting already. A web service answers 503.

    For example:

        try:
            return await pool.acall(x)
        except PoolFullError:
            raise HTTPException(503)
    """


class DriverError(ThreadCtxError):
    """The driver call `.call` failed with the number `.code`, which CUDA calls `.name`.

    For example:

        try:
            driver.synchronize()
        except DriverError as error:
            print(error.name)
    """

    def __init__(self, message: str, code: int, name: str, call: str) -> None:
        super().__init__(message)
        self.code, self.name, self.call = code, name, call

    def __reduce__(self) -> tuple[type, tuple[str, int, str, str], dict[str, object]]:
        return type(self), (str(self), self.code, self.name, self.call), vars(self)


class StackRepairedWarning(RuntimeWarning):
    """Code in a scope left the thread's contexts unbalanced, and leaving put them right.

    The driver does not report the depth of its stack, so an extra entry that leaves the right
    context current can go unnoticed until an outer scope ends.

    For example:

        with gpu_context("cuda0"):
            driver.push_context(driver.primary_context(1))  # never popped, so leaving warns
    """


UNBALANCED = (
    "Code inside a GPU scope pushed or popped a CUDA context without undoing it, and threadctx "
    "has restored the thread's context. Balance each push with a pop, or use gpu_context() there."
)
LEFT_OPEN = (
    "A GPU scope was still open when the scope around it ended, and threadctx has closed both. "
    "If a generator holds it across `yield`, decorate that with @gpu_context(...)."
)
BOUND_INSIDE = (
    "bind_thread() was called inside a GPU scope or a pool's task, so its binding has ended with "
    "that. Call it outside any scope, or give the pool devices=[...]."
)
OUT_OF_ORDER = (
    "A GPU scope was left while a later one on this thread was still open, which happens when a "
    "`with` block is held across `yield`. Use the decorator instead: with @gpu_context(...) on "
    "the generator, it is bound only while it runs."
)
NOT_ENTERED_HERE = (
    "A GPU scope was left on a thread, or in a task, that is not inside it. Leave it where it was "
    "entered. For a generator that moves between them, use the decorator @gpu_context(...)."
)
TASK_NOT_FOLLOWED = (
    "This GPU scope cannot pause with its coroutine, so other code would run in it: whatever runs "
    "the coroutine gives it no contextvars that threadctx can follow. Use asyncio, uvloop or "
    "trio, or decorate the coroutine with @gpu_context(...)."
)
ENDLESS_WAIT = (
    "This would wait for ever: what it needs is held by code that cannot go on until it has "
    "finished. If a task awaits inside updating(), call the pool through asyncio.to_thread, or do "
    "not await there. If blocks of updating() or compile_lock nest, nest them in one order "
    "everywhere. Inside updating(), do not wait for an earlier call. If a model calls its own "
    "pool, call the model directly there, or give the pool more replicas than it has callers."
)
NO_THREAD = "The pool could not start a thread ({!r}). Try again, or raise the limit on processes."
POOL_IS_CLOSED = "This pool has been closed. Make a new one, or keep it open while it is in use."

# After these, every call in the context fails in the same way until the process ends.
STICKY = {
    214: "an uncorrectable ECC error",
    220: "an uncorrectable NVLink error",
    226: "a contained hardware error",
    700: "an illegal memory access",
    702: "a kernel that timed out",
    710: "a device-side assert",
    714: "a stack error in a kernel",
    715: "an illegal instruction",
    716: "a misaligned address",
    717: "an access to the wrong address space",
    718: "an invalid program counter",
    719: "a failed launch",
    721: "a leak of tensor memory",
    810: "the end of its MPS client",
    911: "an error in an external device",
}

_REMEDIES = {
    2: "Free memory on this GPU or choose another; a context alone takes hundreds of MB.",
    3: "The driver could not start. Check nvidia-smi, and dmesg for errors from nvidia_uvm.",
    46: "The GPU is in exclusive mode and in use, or prohibited. Choose another GPU.",
    709: "Its owner destroyed it. Keep it alive while threads use it, or bind to the GPU by name.",
    803: "The driver's library and kernel module do not match. Reboot or reinstall the driver.",
}


def driver_error(code: int, name: str, text: str, call: str) -> DriverError:
    remedy = _REMEDIES.get(code, "Run `threadctx doctor` to check the driver and the GPUs.")
    return DriverError(f"{call} failed with {name} ({code}): {text}. {remedy}", code, name, call)


def no_driver_error(reason: str) -> NoDriverError:
    return NoDriverError(
        f"The NVIDIA driver cannot be loaded ({reason}). Install it, or start the container with "
        "its GPUs. With no GPU, use the target 'cpu', or test with "
        "`threadctx simulate --gpus 2 -- COMMAND`."
    )


def bad_device_order() -> "tuple[str, str] | None":
    """The problem and its remedy, if CUDA_DEVICE_ORDER has a value that the driver refuses."""
    order = os.environ.get("CUDA_DEVICE_ORDER")
    if order in (None, "PCI_BUS_ID", "FASTEST_FIRST"):
        return None
    return (
        f"CUDA_DEVICE_ORDER={order!r} makes the driver show no GPU.",
        "Set it to PCI_BUS_ID or FASTEST_FIRST, in capitals, or unset it.",
    )


def device_error(problem: str, visible: "Sequence[Sequence[object]]") -> DeviceError:
    """`visible` holds an (index, name, UUID, ...) for each GPU."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    limit = "" if setting is None else f" (CUDA_VISIBLE_DEVICES={setting!r})"
    if not visible and (order := bad_device_order()):
        return DeviceError(f"{problem}. {' '.join(order)}")
    if not visible:
        return DeviceError(
            f"{problem}. No GPU is visible{limit}: run `threadctx doctor` to see why, or use the "
            "target 'cpu'."
        )
    listing = ", ".join(f"cuda{index} ({name}, {uuid})" for index, name, uuid, *_ in visible)
    return DeviceError(f"{problem}. Choose one of the visible GPUs{limit}: {listing}.")


on_refused_fork: "list[Callable[[], None]]" = []  # for `threadctx run --watch`


def note_refused_fork() -> None:
    for callback in on_refused_fork:
        callback()


def fork_error() -> ForkError:
    note_refused_fork()
    return ForkError(
        "This process was forked after its parent had initialised CUDA, so it can never use a "
        "GPU. Keep CUDA out of the parent until it has forked (`threadctx doctor --import MODULE` "
        "finds the import that starts it), or start a new interpreter: GpuProcessPoolExecutor, "
        "the 'spawn' start method, or a subprocess with env=child_env(...)."
    )


def no_context_error(action: str) -> NoContextError:
    return NoContextError(
        f"This thread has no CUDA context to {action}. Enter gpu_context('cuda0') first, or name "
        "the GPU."
    )
