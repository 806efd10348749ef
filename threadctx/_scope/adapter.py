"""What an adapter can do. Each overrides only what its library needs."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from threadctx._errors import ThreadCtxError
from threadctx._scope.scope import Binding, gpu_context

NOT_STARTED = "not started"


class Adapter:
    """Keeps one library in step with scopes. One instance serves every thread.

        class FastLibAdapter(Adapter):
            def scope(self, device):
                return self.library.using_device(device)

    `library` is the module that the adapter was registered for. Set `follows_context` if the
    library starts on the driver's current context, and so need not join scopes that were open
    before it was imported.
    """

    follows_context = False

    def __init__(self, library: Any) -> None:
        self.library = library

    def prepare(self) -> None:
        """Makes the lasting changes that the library needs. It is called many times."""

    def scope(self, device: Any) -> AbstractContextManager[object]:
        """A context manager that makes the library use GPU number `device` on this thread.

        It is entered after the scope's push and left before its pop. It never sees an exception.
        If `current_device` has answered with the CPU, `device` may be that answer.

        A thread that is bound for life leaves it as the thread ends, when `threading.local` data
        may be gone. Errors are ignored then.
        """
        return nullcontext()

    def scope_for(self, binding: Binding) -> Callable[[], AbstractContextManager[object]] | None:
        """What each scope on `binding` calls in place of `scope`; or None for nothing.

        The answer is kept, so this is the place for work that depends only on the context.
        """
        return None if type(self).scope is Adapter.scope else partial(self.scope, binding.device)

    def as_target(self, thing: Any) -> object:
        """A GPU's number, or "cpu", if `thing` is one of the library's devices; otherwise None."""
        return None

    def current_device(self) -> object:
        """What the library has chosen for this thread, if anything. It must not start CUDA.

        That is a GPU's number, "cpu", or a device that `as_target` knows. A choice that differs
        from the scope's is set again with `scope` when a paused task or generator goes on.
        """
        return None

    def describe(self) -> str | None:
        """For `report()`: where the library would work on this thread. It must not start CUDA."""
        device = self.current_device()
        if device is None:
            return "no device chosen"
        return device_name(device) if isinstance(device, int) else str(device)

    def use_stream(self, stream: Any) -> AbstractContextManager[object] | None:
        """For private streams: a context manager that makes `stream` the library's current one.

        `stream` is what `current_stream()` gives. Leaving returns to the default stream.
        """
        return None

    def current_streams(self) -> Collection[int]:
        """The handles of the library's current streams on this thread, for all GPUs."""
        return ()

    def gpus_holding(self, thing: Any) -> Collection[int] | None:
        """Where `thing` has memory, if it is one of the library's arrays or models; or None."""
        return None

    def free_cache(self) -> None:
        """Gives the memory that the library has cached on the current GPU back to the driver."""

    def _own_choice(self, given: object) -> Callable[[], AbstractContextManager[object]] | None:
        """What chooses the current device again, unless it is the one that a scope has `given`."""
        chosen: Any = self.current_device()
        if chosen is None or chosen == given:
            return None
        number = chosen if hasattr(chosen, "__index__") else self.as_target(chosen)
        if not hasattr(number, "__index__"):
            return partial(self.scope, chosen)
        return None if number == given else self.scope_for(gpu_context(number))

    def _after_claim(self, binding: Binding) -> None:
        """This process has claimed a GPU, and is bound to it."""

    def _before_making_workers(self) -> None:
        """This thread is about to make workers for some GPUs."""

    def _before_emptying_stack(self) -> None:
        """Every context is about to leave this thread's stack."""

    def _stream_affinity(self) -> object:
        """Something of this thread's, for which the library keeps memory on each stream."""


def device_name(index: int | None) -> str:
    return "no context" if index is None else f"cuda{index}"


def failure(adapter_class: type, activity: str, error: Exception) -> ThreadCtxError:
    return ThreadCtxError(
        f"The adapter {adapter_class.__module__}.{adapter_class.__qualname__} failed while "
        f"{activity}, with {type(error).__name__}: {error}. Mend it, or do not register it."
    )
