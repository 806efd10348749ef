"""Serving one PyTorch module from many threads and tasks."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any, overload

from threadctx._errors import DeviceError, ThreadCtxError
from threadctx._scope import registry
from threadctx._scope.targets import means_all, parse_many
from threadctx._serving.pool import Pool, whole_number
from threadctx._serving.spreading import default_size, spread
from threadctx._serving.updating import Updating

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Protocol

    from typing_extensions import TypeVar

    _Result = TypeVar("_Result", default=Any)  # so that a bare `ModelPool` is a valid annotation
    _Output = TypeVar("_Output", covariant=True)

    class _Module(Protocol[_Output]):
        """PyTorch types a module's `__call__` as Any, so the result's type comes from `forward`."""

        @property
        def forward(self) -> Callable[..., _Output]: ...

else:
    from typing import TypeVar

    _Result = TypeVar("_Result")


class ModelPool(Pool[_Result]):
    """Serves a module to any number of threads and tasks. TorchCall it as you would the module.

        pool = ModelPool(model.eval(), devices="all", replay=True, max_batch_size=64)
        scores = pool(**tokens)

    It computes with no gradients, and results come back on the device of the arguments. `devices`
    puts one set of weights on each GPU; by default the model runs where it is. `size` is the
    number of calls that may run at once, by default 8 on each GPU with `replay` and otherwise 1.

    `replay` records repeated calls as CUDA graphs. With `max_batch_size`, calls that have to wait
    are joined along the first axis, up to that many rows. A call raises PoolFullError if
    `max_waiting` others are waiting already. `stats()` says why calls ran apart, or eagerly.

    Before CUDA 12.4, recording can disturb CUDA calls on other threads. A call runs eagerly if
    memory runs out while it is recorded. Each replica keeps a cuBLAS workspace of about 32 MB,
    which later pools reuse.
    """

    @overload
    def __init__(
        self,
        model: _Module[_Result],
        size: int | None = None,
        *,
        devices: object = None,
        replay: bool = False,
        max_batch_size: int | None = None,
        max_waiting: int | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self: ModelPool[Any],
        model: object,
        size: int | None = None,
        *,
        devices: object = None,
        replay: bool = False,
        max_batch_size: int | None = None,
        max_waiting: int | None = None,
    ) -> None: ...

    def __init__(
        self,
        model: Any,
        size: int | None = None,
        *,
        devices: object = None,
        replay: bool = False,
        max_batch_size: int | None = None,
        max_waiting: int | None = None,
    ) -> None:
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(model, torch.nn.Module):
            raise TypeError(
                "ModelPool takes a torch.nn.Module. For any other callable, use ReplicaPool."
            )
        if torch.__version__ < "2.4":
            raise ThreadCtxError(f"ModelPool needs PyTorch 2.4 or later, not {torch.__version__}.")
        from threadctx._libraries.torch.backend import TorchBackend, home_of, servable

        size = whole_number("size", size, 1)
        max_batch_size = whole_number("max_batch_size", max_batch_size, 1) or 1
        model = servable(model, replay)
        home = home_of(model)
        # "all" on a machine with no GPU means the CPU, so that one program runs anywhere.
        stays = devices is None or (means_all(devices) and not torch.cuda.is_available())
        gpus = None if stays else parse_many(devices)
        numbers = {home.index} if gpus is None else {gpu.device for gpu in gpus}
        if None in numbers and len(numbers) > 1:
            raise DeviceError("A pool runs on the CPU or on GPUs. Leave 'cpu' out of `devices`.")
        kind = "cpu" if None in numbers else "cuda"
        self._torch = TorchBackend(model, home, kind, replay, max_batch_size, len(numbers) > 1)
        super().__init__(self._torch, max_batch_size, max_waiting)
        spread(self._scheduler, self._torch, gpus, size or default_size(gpus, self._torch.pads))

    def updating(self) -> Updating:
        """No call is running inside this block, and all later ones see what it has changed.

        For example:

            with pool.updating():
                model.load_state_dict(weights)
        """
        return Updating(self._torch.updating, _join_default_stream)


def _join_default_stream() -> None:
    """Calls wait for that stream alone."""
    for stream in registry.current_streams():
        stream.join_default()
