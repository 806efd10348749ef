from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import SupportsIndex

started_at: list[str]
starters: list[Callable[[], object]]
asked_at: dict[int, int]

class Handle(int): ...

def set_device(n: SupportsIndex) -> None:
    """Make GPU `n`'s primary context current, as `cudaSetDevice` does. Initialises CUDA.

    It replaces the top of the thread's context stack, or pushes if the stack is empty.

    For example:

        driver.set_device(1)
    """

def get_device() -> int | None:
    """The current context's GPU number, or None on an unbound thread. Initialises nothing.

    For example:

        with gpu_context("cuda1"):
            assert driver.get_device() == 1
    """

def primary_context(n: SupportsIndex) -> int:
    """The handle of GPU `n`'s primary context, which is never released. Initialises CUDA.

    For example:

        driver.push_context(driver.primary_context(1))
    """

def push_context(handle: SupportsIndex) -> AbstractContextManager[int]:
    """Push a context onto this thread's stack. Initialises CUDA.

    In a `with` statement, it is popped on leaving. For example:

        with driver.push_context(driver.primary_context(1)):
            launch()
    """

def pop_context() -> int:
    """Pop this thread's current context and return its handle. Initialises nothing.

    For example:

        handle = driver.pop_context()
    """

def current_context() -> int | None:
    """The current context's handle, or None on an unbound thread. Initialises nothing.

    For example:

        is_bound = driver.current_context() is not None
    """

def synchronize() -> None:
    """Wait, without the GIL, for all work in the current context. Initialises nothing.

    For example:

        with gpu_context("cuda1"):
            driver.synchronize()
    """

def note_asked(device: int) -> None: ...
def initialize() -> None: ...
def initialize_quietly() -> None: ...
def initialized_here() -> bool: ...
def forked_late() -> bool: ...
def describe_driver() -> tuple[str, bool]: ...
def primary_is_active(n: SupportsIndex) -> bool: ...
def set_primary_schedule(n: SupportsIndex, schedule: int) -> None: ...
def query_devices() -> list[tuple[int, str, str, str, int]]: ...
def error_name(code: int) -> str: ...
def life_of(context: int) -> int | None: ...
def owner_of(address: int) -> int | None: ...
def context_status(context: int, query: bool, wait: bool) -> int: ...
