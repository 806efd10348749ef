"""GPU workers for gunicorn: `gunicorn -c python:threadctx.integrations.gunicorn app:app`.

In a configuration file of your own, import `pre_fork` and `post_fork`, or call `make_hooks`.
"""

from threadctx._hosts.gunicorn.hooks import make_hooks
from threadctx._loading.load_once import load_once

__all__ = ["load_once", "make_hooks", "post_fork", "pre_fork"]

make_hooks.__module__ = __name__
pre_fork, post_fork = make_hooks()
