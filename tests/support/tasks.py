"""Tasks that spawned workers can import."""

import os
import threading
from pathlib import Path

from support import cuda, wait_until


def gpu_once_released(started, released):
    started.touch()
    wait_until(released.exists)
    return cuda.uuid()


def meet(folder, count):
    """Returns once `count` threads have called it, so that each worker takes one task."""
    worker = threading.get_native_id()
    Path(folder).mkdir(exist_ok=True)
    Path(folder, str(worker)).touch()
    wait_until(lambda: len(os.listdir(folder)) >= count)
    return worker, cuda.uuid()


def gpu_inside(binding):
    with binding:
        return cuda.uuid()


_remembered = []


def remember(*values):
    _remembered.extend(values)
    return _remembered
