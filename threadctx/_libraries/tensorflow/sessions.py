"""Refuses to run a graph of TensorFlow 1 that would land on another GPU than the scope's.

A session has no default device to set. Giving a device to each op as it is built would not do:
`tf.saved_model.save` builds such a graph too, and its models would be pinned to one GPU.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import Any

from threadctx._errors import DeviceError

# For each session, the GPU and the version of its graph that last passed.
_passed: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def check(session: Any, device: int, gpus: dict[str, int]) -> None:
    """`device` is the scope's GPU, and `gpus` is what `logical_devices` gives."""
    state = device, session.graph.version
    if _passed.get(session) == state:
        return
    listed = session._config.gpu_options.visible_device_list if session._config else ""
    default = int(listed.partition(",")[0] or 0)
    if default != device and _has_any(session, gpus) and _leaves_choice(session.graph, gpus):
        name = next((name for name, number in gpus.items() if number == device), None)
        remedy = f'Build it under `with graph.device("{name}")`' if name else "Show it that GPU"
        raise DeviceError(
            f"This graph of TensorFlow 1 would run on cuda{default}, in a scope on cuda{device}: "
            f"scopes do not place such graphs. {remedy}, and give its session "
            "ConfigProto(allow_soft_placement=True). Or give the process one GPU, with claim_gpu()."
        )
    _passed[session] = state


def _has_any(session: Any, gpus: Collection[str]) -> bool:
    """False if the session is remote, or was told to use no GPU."""
    return not session.sess_str and any(
        _short(each.name) in gpus for each in session.list_devices()
    )


def _leaves_choice(graph: Any, gpus: Collection[str]) -> bool:
    """Whether the graph names no GPU, and has work that TensorFlow is free to place."""
    ops = graph.get_operations()
    return all(_short(op.device) not in gpus for op in ops) and any(
        not op.device and op.type != "NoOp" and "_class" not in op.node_def.attr for op in ops
    )


def _short(name: str) -> str:
    return name.rpartition("device:")[2]
