"""Sizes as people write them, and each GPU's free memory, read through NVML with no context."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Collection, Iterable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any

from threadctx._driver.devices import Device
from threadctx._errors import ThreadCtxError
from threadctx._gpus.ledger import Ledger

# A job that has not taken its memory by then may never, or NVML cannot tell which process it is.
_PROMISE_SECONDS = 300
_MIB = 1 << 20

_SIZE = re.compile(r"((?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[0-9]+)?) ?(?:([kmgt])(i?b?)|b|bytes)?")


def parse_size(size: object) -> int:
    """GB is 10**9 bytes. GiB, Gi and G are 2**30."""
    amount = math.nan
    if isinstance(size, str) and (match := _SIZE.fullmatch(" ".join(size.lower().split()))):
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        amount = float(match[1]) * (1000 if match[3] == "b" else 1024) ** power
    elif isinstance(size, Real) and not isinstance(size, bool):
        amount = float(size)
    if not 0 <= amount < math.inf:
        raise ValueError(f"{size!r} is not a size. Give bytes, or text such as '8GiB' or '500 MB'.")
    return math.ceil(amount)


def describe_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def for_ties(gpus: Collection[Device]) -> dict[Device, int]:
    """The free memory of each, if there is a choice and NVML can say."""
    with contextlib.closing(Meter()) as meter, contextlib.suppress(ThreadCtxError):
        if len(set(gpus)) > 1:
            return meter.free(set(gpus))
    return {}


class Meter:
    """Reads NVML from its first use until it is closed."""

    _nvml: Any = None

    def free(self, gpus: Iterable[Device]) -> dict[Device, int]:
        return {gpu: int(self._ask("MemoryInfo", gpu).free) for gpu in gpus if gpu.index >= 0}

    def promised(self, ledger: Ledger, gpu: Device) -> int:
        """The memory that recent claims asked for, and have not yet taken."""
        wanted, pids = 0, set()
        for place in ledger.places(gpu.uuid):
            for mark in ledger.marks(_promise(gpu, place)):
                if time.monotonic() < mark.start + _PROMISE_SECONDS:
                    wanted += len(mark) * _MIB
                    pid, is_here = ledger.pid_at(gpu.uuid, place)
                    pids.update([pid] if is_here else [])
        return max(wanted - self._used_by(gpu, pids), 0) if wanted else 0

    def _used_by(self, gpu: Device, pids: Collection[int]) -> int:
        """By those processes and their descendants."""
        try:
            users = self._ask("ComputeRunningProcesses", gpu)
        except (ThreadCtxError, AttributeError):
            return 0
        ours = (user for user in users if any(pid in pids for pid in _lineage(user.pid)))
        return sum(user.usedGpuMemory or 0 for user in ours)

    def _ask(self, what: str, gpu: Device) -> Any:
        try:
            import pynvml
        except ImportError as error:
            raise ThreadCtxError(
                "min_free_memory needs NVIDIA's package for NVML. Install it: pip install "
                "nvidia-ml-py"
            ) from error
        try:
            if self._nvml is None:
                pynvml.nvmlInit()
                self._nvml = pynvml
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
            return getattr(pynvml, f"nvmlDeviceGet{what}")(handle)
        except pynvml.NVMLError as error:
            raise ThreadCtxError(
                f"NVML cannot say how much memory is free ({error}). Check that nvidia-smi shows "
                "it (a container needs the 'utility' capability), or leave out min_free_memory."
            ) from error

    def close(self) -> None:
        nvml, self._nvml = self._nvml, None
        if nvml is not None:
            with contextlib.suppress(nvml.NVMLError):
                nvml.nvmlShutdown()


def promise(ledger: Ledger, gpu: Device, place: int, size: int) -> None:
    """Adds `size` to the claim that `ledger` holds. The mark's start is the time."""
    ledger.mark(_promise(gpu, place), int(time.monotonic()), -(-size // _MIB))


def _promise(gpu: Device, place: int) -> str:
    return f"the memory of {gpu.uuid}@{place}"


def _lineage(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        while pid:
            yield pid
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
