"""Serving one PyTorch module from many threads and tasks."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import repeat
from numbers import Real
from types import MethodType
from typing import TYPE_CHECKING, Any, overload

from threadctx._driver import cuda_api
from threadctx._errors import DeviceError, ThreadCtxError
from threadctx._gpus.free_memory import parse_size
from threadctx._scope import registry
from threadctx._scope.targets import means_all, parse_many, ray_gave_no_gpu
from threadctx._serving.pool import Pool, whole_number
from threadctx._serving.requests import Call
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
    """Serves a module, or one of its methods, to any number of threads and tasks.

        pool = ModelPool(model.eval(), devices="all", replay=True, max_batch_size=64)
        scores = pool(**tokens)

    Call it as you would the module. It computes with no gradients, and results come back on the
    device of the arguments. `devices` puts one set of weights on each GPU; by default the model
    runs where it is. `size` is the number of batches that may run at once, by default 8 on each GPU
    with `replay` and otherwise 1.

    `replay` records repeated calls as CUDA graphs, in at most `max_memory` on each GPU. With
    `max_batch_size`, calls that have to wait are joined along the first axis, up to that many rows.
    With `pad`, calls that differ in their second axis are padded on the right with that value, or
    with a dict's value for each keyword and 0 for the rest.

    With `preprocess`, a caller gives one item and gets its row. `preprocess(items)` returns an
    entry for each, or a mapping from keywords to such lists, as a tokenizer does.

    A call raises PoolFullError if `max_waiting` others are waiting already, or once it has waited
    for `queue_timeout` seconds. `stats()` says why calls ran apart, or eagerly.

    Before CUDA 12.5, recording can disturb CUDA calls on other threads. Each stream that replays
    keeps a cuBLAS workspace of about 32 MB, which later pools reuse.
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
        queue_timeout: float | None = None,
        max_memory: int | str | None = None,
        pad: float | Mapping[str, float] | None = None,
        preprocess: Callable[[list[Any]], Any] | None = None,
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
        queue_timeout: float | None = None,
        max_memory: int | str | None = None,
        pad: float | Mapping[str, float] | None = None,
        preprocess: Callable[[list[Any]], Any] | None = None,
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
        queue_timeout: float | None = None,
        max_memory: int | str | None = None,
        pad: float | Mapping[str, float] | None = None,
        preprocess: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        torch, owner = (
            sys.modules.get("torch"),
            model.__self__ if type(model) is MethodType else model,
        )
        if torch is None or not isinstance(owner, torch.nn.Module):
            raise TypeError(
                "ModelPool takes a torch.nn.Module, or a method of one. For any other callable, "
                "use ReplicaPool."
            )
        if torch.__version__ < "2.4":
            raise ThreadCtxError(f"ModelPool needs PyTorch 2.4 or later, not {torch.__version__}.")
        from threadctx._libraries.torch.backend import TorchBackend
        from threadctx._libraries.torch.entry import Entry

        size = whole_number("size", size, 1)
        max_rows = whole_number("max_batch_size", max_batch_size, 1) or 1
        memory, pad = None if max_memory is None else parse_size(max_memory), _checked_pad(pad)
        if preprocess is not None and not callable(preprocess):
            raise TypeError(f"preprocess is a function of a list of items, not {preprocess!r:.80}.")
        entry = Entry(model)
        # "all" on a machine with no GPU means the CPU, so that one program runs anywhere.
        stays = devices is None or (
            means_all(devices) and (ray_gave_no_gpu() or _has_no_gpu(torch))
        )
        gpus = None if stays else parse_many(devices)
        numbers = {entry.home.index} if gpus is None else {gpu.device for gpu in gpus}
        if None in numbers and len(numbers) > 1:
            raise DeviceError("A pool runs on the CPU or on GPUs. Leave 'cpu' out of `devices`.")
        self._torch = TorchBackend(entry, numbers, preprocess, pad, replay, max_rows, memory)
        self._keywords = None if preprocess else _keywords_of(entry.module, model)
        super().__init__(self._torch, max_rows, max_waiting, queue_timeout)
        spread(self._scheduler, self._torch, gpus, size or default_size(gpus, self._torch.replays))

    def _calls_for(self, items: Iterable[Any], keywords: dict[str, Any]) -> Iterator[Call]:
        """It takes a tokenizer's output for each item, or for all of them."""
        if self._keywords is None or isinstance(items, (str, bytes)):
            return super()._calls_for(items, keywords)
        describer, is_keywords = self._torch.describer, self._keywords
        if isinstance(items, Mapping):
            raws = repeat(describer.raw((None,), keywords))
            return describer.items(raws, list(items), zip(*items.values()))
        return (
            self._prepare((), {**item, **keywords})
            if isinstance(item, Mapping) and is_keywords(item)
            else self._prepare((item,), keywords)
            for item in items
        )

    def updating(self) -> Updating:
        """No call is running inside this block, and all later ones see what it has changed.

        For example:

            with pool.updating():
                model.load_state_dict(weights)

        If the block raises after a change, calls raise until another such block has succeeded.
        """
        return Updating(self._torch.updating, _join_default_stream, self._torch.watch)


def _checked_pad(pad: Any) -> Any:
    values = pad.values() if isinstance(pad, Mapping) else [] if pad is None else [pad]
    if pad is True or pad is False or not all(isinstance(value, Real) for value in values):
        raise TypeError(
            f"pad is the number to pad with, such as 0, or a dict by keyword, not {pad!r:.80}."
        )
    return dict(pad) if isinstance(pad, Mapping) else pad


def _has_no_gpu(torch: Any) -> bool:
    """PyTorch also finds none after a late fork, which must not pass in silence."""
    if torch.cuda.is_available():
        return False
    if cuda_api.forked_late():
        cuda_api.initialize()  # which raises ForkError
    return True


def _keywords_of(module: Any, model: Any) -> Callable[[Any], bool]:
    """Says whether a mapping is meant as the model's keywords, and not as its one argument."""
    try:
        parameters = inspect.signature(model if type(model) is MethodType else module.forward)
    except (TypeError, ValueError):  # TorchScript
        return lambda item: False
    names, kinds = set(parameters.parameters), [p.kind for p in parameters.parameters.values()]
    first, kind = min(kinds, default=-1), inspect.Parameter
    return lambda item: (
        (bool(item) and names.issuperset(item))
        or first >= kind.KEYWORD_ONLY
        or (first == kind.VAR_POSITIONAL and not isinstance(item, dict))
    )


def _join_default_stream() -> None:
    """Calls wait for that stream alone."""
    for stream in registry.current_streams():
        stream.join_default()
