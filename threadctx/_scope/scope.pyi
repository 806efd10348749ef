from collections.abc import Callable
from inspect import Signature
from typing import Any, ClassVar, TypeVar, final, overload

from threadctx._scope.contexts import ContextRef

_Function = TypeVar("_Function", bound=Callable[..., Any])

@final
class Binding:
    """A GPU context to run code in: a context manager, for `async with` too, and a decorator.

    Get one from `gpu_context()` or `capture()`. It is immutable and re-entrant, and threads may
    share it. Entering it initialises CUDA; making it and decorating with it do not.

    For example:

        @gpu_context("cuda1")
        def work(): ...
    """

    __signature__: ClassVar[Signature]
    @property
    def _ref(self) -> ContextRef: ...
    @property
    def device(self) -> int | None:
        """The GPU's number, or None if this binds nothing. Initialises nothing."""
    @property
    def handle(self) -> int | None:
        """The CUDA context as an integer, or None if this binds nothing. Initialises CUDA."""
    def __enter__(self) -> Binding: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...
    async def __aenter__(self) -> Binding: ...
    async def __aexit__(self, kind: object, error: object, traceback: object) -> None: ...
    @overload
    def __call__(self, function: _Function) -> _Function: ...
    @overload
    def __call__(self, function: int | None = None) -> None: ...
    def __copy__(self) -> Binding: ...
    def __deepcopy__(self, memo: object) -> Binding: ...

def gpu_context(target: object) -> Binding:
    """A Binding for a GPU: `with gpu_context("cuda0"): ...`. Initialises nothing.

    `target` is a name or number, a UUID, a PCI bus id, a Theano context name, "cpu", a handle
    from `threadctx.driver`, or a device or context of threadctx or of a library with an adapter.

    For example:

        with gpu_context("cuda1"):
            model.to("cuda")
    """

def current_binding() -> Binding | None: ...
def bind_until_thread_ends(binding: Binding, inherited: bool = False) -> None: ...
def end_thread_binding() -> None: ...
def drivers_ref() -> ContextRef | None: ...
def binding_of(ref: ContextRef) -> Binding: ...
