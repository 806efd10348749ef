"""anyio's threads, through which FastAPI steps a dependency that has a scope around its yield."""

from __future__ import annotations

from typing import Any

from threadctx._follow.propagation import lend
from threadctx._follow.tasks import send_context_along
from threadctx._patching.import_hook import when_imported
from threadctx._patching.patches import patch, supports, wrap

supports("anyio", (3,), None, "Install anyio 4.")


def reach_threads(anyio: Any) -> None:
    for backend in ("_asyncio", "_trio"):
        when_imported(f"anyio._backends.{backend}", _reach_worker_threads)


@patch("anyio", "ways into a thread and back")
def _reach_worker_threads(backend: Any) -> None:
    """With inheritance, work runs in its submitter's context, and may open a block for its task.
    With `inherit()`, a call into the loop runs in its caller's.

    This lies beneath `to_thread.run_sync`, which anyone may have taken a copy of by now.
    """
    name = "run_sync_in_worker_thread"
    classes = (each for each in vars(backend).values() if isinstance(each, type))
    own = (each for each in classes if each.__module__ == backend.__name__ and name in vars(each))
    owner = next(own, backend)  # anyio 3 has a function, which takes *args

    async def run_sync(original: Any, func: Any, *args: Any, **options: Any) -> Any:
        work = lend(func)
        try:
            return await original(work, *args, **options)
        finally:
            work.take_back(args if owner is backend else args[0])

    wrap(owner, name, run_sync)
    wrap(owner, "run_async_from_thread", send_context_along)
    wrap(owner, "run_sync_from_thread", send_context_along)
