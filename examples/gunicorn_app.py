"""A WSGI app whose workers each have a GPU.

gunicorn -c python:threadctx.integrations.gunicorn --workers 4 --preload gunicorn_app:app
"""

import json
import os
from collections.abc import Callable

from threadctx import devices, driver
from threadctx.integrations.gunicorn import load_once


@load_once
def model() -> str:
    """Load your model here. This runs in the worker, so --preload leaves the master clean."""
    return devices()[driver.get_device()].uuid


def app(environ: dict[str, object], start_response: Callable[..., object]) -> list[bytes]:
    start_response("200 OK", [("Content-Type", "application/json")])
    return [json.dumps({"pid": os.getpid(), "gpu": model()}).encode()]
