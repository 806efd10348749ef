"""GPU workers for Celery: `use_gpus(app)`."""

from threadctx._hosts.celery.worker import use_gpus
from threadctx._loading.load_once import load_once

__all__ = ["load_once", "use_gpus"]

use_gpus.__module__ = __name__
