"""What a parent needs in order to start child processes that can use a GPU."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Optional

from threadctx._driver import cuda_api
from threadctx._driver.devices import Device, devices, devices_seen_with, unknown_device
from threadctx._errors import DeviceError
from threadctx._gpus import child_flags, health
from threadctx._scope.scope import Binding, current_binding
from threadctx._scope.targets import parse_many

EnvEdits = tuple[tuple[str, Optional[str]], ...]  # variables to set, or with None to remove

CPU = Device(-1, "the CPU", "cpu", "", 0)  # its `uuid` is a target, as a GPU's is


def cuda_initialized() -> bool:
    """Whether anything has initialised CUDA here, or in a parent before it forked this process.

    If so, a fork from here cannot use a GPU. Initialises nothing.

    For example:

        start_method = "spawn" if cuda_initialized() else "fork"
    """
    return cuda_api.initialized_here() or cuda_api.forked_late()


def child_env(
    target: object, env: Mapping[str, str] | None = None, *, numbers: bool = False
) -> dict[str, str]:
    """A copy of `env`, or of os.environ, in which a new process sees those GPUs alone, from cuda0.

    `target` is one GPU or several, read as this process would read them; "cpu" hides every GPU.
    Initialises nothing. It changes these variables:

    - CUDA_VISIBLE_DEVICES holds each GPU's UUID. With `numbers` it holds nvidia-smi's numbers, and
      CUDA_DEVICE_ORDER is set to PCI_BUS_ID so that CUDA counts in the same way.
    - In THEANO_FLAGS, `device` becomes cuda0. If the flags or .theanorc use `init_gpu_device` or
      `contexts`, those do instead, and a named context stays on its GPU if the child has it.
    - THEANO_GPU_IS_ALREADY_ACTIVE is removed.

    For example:

        subprocess.run(["python", "validate.py"], env=child_env("cuda1"))
    """
    result = dict(os.environ if env is None else env)
    apply(edits_for(gpus_of(target), result, numbers), result)
    return result


def gpus_of(targets: object) -> list[Device]:
    """Also checks that they exist."""
    indexes = [binding.device for binding in parse_many(targets)]
    visible = devices() if set(indexes) != {None} else []
    for index in indexes:
        if index is not None and index >= len(visible):
            raise unknown_device(f"There is no GPU number {index}")
    return [CPU if index is None else visible[index] for index in indexes]


def edits_for(gpus: Collection[Device], env: Mapping[str, str], numbers: bool = False) -> EnvEdits:
    gpus = list(dict.fromkeys(gpus))  # CUDA shows none if one is named twice
    if gpus == [CPU]:
        gpus = []
    elif CPU in gpus:
        raise DeviceError("'cpu' hides every GPU from a process. Give either it or some GPUs.")
    names = _numbers(gpus) if numbers and gpus else map(name_of, gpus)
    return (
        ("CUDA_VISIBLE_DEVICES", ",".join(names)),
        *([("CUDA_DEVICE_ORDER", "PCI_BUS_ID")] if numbers else []),
        ("THEANO_FLAGS", child_flags.for_child(env, [gpu.index for gpu in gpus])),
        (child_flags.GUARD_VARIABLE, None),
    )


def name_of(gpu: Device) -> str:
    # Before driver 470 a MIG instance reports its GPU's UUID, and is named MIG-GPU-UUID/GI/CI.
    entries = (entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))
    return next((entry for entry in entries if entry.startswith(f"MIG-{gpu.uuid}/")), gpu.uuid)


def _numbers(gpus: Sequence[Device]) -> list[str]:
    """In the order of the bus, since libraries that read integers hand them to NVML."""
    for name in map(name_of, gpus):
        if name.startswith("MIG-"):
            raise DeviceError(f"{name} is a MIG instance, which has no number. Use its UUID.")
    installed = {gpu.uuid: gpu.index for gpu in installed_gpus(CUDA_DEVICE_ORDER="PCI_BUS_ID")}
    return [str(installed[gpu.uuid]) for gpu in gpus]


def installed_gpus(**settings: str) -> list[Device]:
    """Those that CUDA_VISIBLE_DEVICES hides too."""
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return devices_seen_with(env | settings)


def apply(edits: EnvEdits, env: MutableMapping[str, str]) -> EnvEdits:
    """Returns the edits that undo these."""
    undo = tuple((name, env.get(name)) for name, _ in edits)
    for name, value in edits:
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
    return undo


def narrow_this_process(edits: EnvEdits) -> None:
    apply(edits, os.environ)
    health.forget()
    # Older versions of PyTorch remember a count that they took without starting CUDA.
    count = getattr(sys.modules.get("torch.cuda"), "device_count", None)
    if forget := getattr(count, "cache_clear", None):
        forget()


def keeping_own_context(binding: Binding) -> Binding:
    """For a worker that has imported its app: `binding`, or a private context that is on its GPU.

    `pycuda.autoinit` leaves one current, and the app's engines and buffers belong to it.
    """
    current = current_binding()
    is_own = current is not None and not current._ref.primary and current.device == binding.device
    return current if current is not None and is_own else binding


child_env.__module__ = cuda_initialized.__module__ = "threadctx"
