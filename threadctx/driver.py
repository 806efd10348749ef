"""The CUDA driver's context primitives, with integer handles.

They act on the driver alone: no other library is told, and nothing is restored.
"""

from threadctx._driver.cuda_api import (
    current_context,
    get_device,
    pop_context,
    primary_context,
    push_context,
    set_device,
    synchronize,
)

__all__ = [
    "current_context",
    "get_device",
    "pop_context",
    "primary_context",
    "push_context",
    "set_device",
    "synchronize",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
