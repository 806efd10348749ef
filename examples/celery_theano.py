"""A Celery task that reads a Theano shared variable on its worker's GPU.

celery -A celery_theano worker --concurrency 2
python -c 'import celery_theano as c; print(c.row.delay(1).get())'

It uses Redis on this machine, unless CELERY_CONFIG_MODULE names other settings.
"""

import os
from typing import Any

import numpy as np
from celery import Celery

from threadctx import devices
from threadctx.integrations.celery import load_once, use_gpus
from threadctx.integrations.theano import use

app = Celery("celery_theano")
if "CELERY_CONFIG_MODULE" not in os.environ:
    app.conf.update(broker_url="redis://localhost", result_backend="redis://localhost")
use_gpus(app)


@load_once
def table() -> Any:
    use("cuda0")  # each child sees its own GPU as cuda0
    import theano

    return theano.shared(np.arange(12, dtype="float32").reshape(4, 3))


@app.task
def row(index: int) -> dict[str, Any]:
    values = table().get_value()[index].tolist()
    return {"values": values, "variable": type(table()).__name__, "gpu": devices()[0].uuid}
