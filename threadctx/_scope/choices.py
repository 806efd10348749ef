"""Lets the devices that libraries have chosen for a thread decide what `capture()` gives."""

from __future__ import annotations

from threadctx._driver import cuda_api
from threadctx._scope import entries
from threadctx._scope.contexts import ContextRef
from threadctx._scope.scope import gpu_context

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threadctx._scope.adapter import Adapter

    OnCpu = tuple[tuple[Adapter, object], ...]

_NO_GPU = ContextRef("cpu")


def ref_for(target: object) -> ContextRef:
    """For what an adapter's `as_target` gives."""
    return target if isinstance(target, ContextRef) else gpu_context(target)._ref


def chosen(adapters: list[Adapter]) -> tuple[ContextRef | None, OnCpu]:
    """What comes before the driver's context, if anything, and each choice of the CPU."""
    preferred, on_cpu = None, []
    for adapter in adapters:
        device = adapter.current_device()
        if device is None:
            continue
        if hasattr(device, "__index__"):
            # If it only repeats what the scope told it, the driver knows better.
            if device not in (entries.bound_device(), cuda_api.get_device()):
                preferred = preferred or ref_for(device)
        elif (ref := ref_for(device).peek()).index < 0:
            on_cpu.append((adapter, device))
        else:
            preferred = preferred or ref
    return preferred, tuple(on_cpu)


def with_libraries_on_cpu(ref: ContextRef | None, on_cpu: OnCpu) -> ContextRef:
    return (ref or _NO_GPU).with_on_cpu(on_cpu)
