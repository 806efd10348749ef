"""Celery: a GPU for each worker."""

from threadctx._patching.patches import supports

supports("celery", (5,), (7,), "Install Celery 5.4 or later.")
