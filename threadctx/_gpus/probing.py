"""Asks a throwaway process whether a GPU gives a context, so that this one stays free to choose."""

from __future__ import annotations

import os

from threadctx._driver import listing
from threadctx._driver.devices import Device
from threadctx._errors import DriverError, ThreadCtxError
from threadctx._gpus import assignment, children, health
from threadctx._scope.scope import gpu_context


def failure(gpu: Device) -> DriverError | None:
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": children.name_of(gpu)}
    try:
        listing.ask_helper(env, "context", may_fork=True)
    except DriverError as error:
        return error
    except ThreadCtxError:
        pass  # a slow answer proves nothing against it
    return None


def gives_context(gpu: Device) -> bool:
    """Also sets it aside, or restores it."""
    if gpu != children.CPU and (error := failure(gpu)):
        health.set_aside(gpu.index, error)
        return False
    health.restore(gpu.index)
    return True


def gives_context_here(gpu: Device) -> bool:
    """For a process that keeps all its GPUs in view, and so can simply try."""
    return gpu == children.CPU or assignment.gives_context(gpu_context(gpu.index))
