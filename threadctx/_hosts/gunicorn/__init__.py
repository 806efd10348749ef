"""gunicorn: a GPU for each worker."""

from threadctx._patching.patches import supports

supports("gunicorn", (20,), None, "Install gunicorn 21 or later.")
