"""One GPU for each request of an ASGI application: `app.add_middleware(GpuMiddleware)`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from threadctx._follow.generators import BoundCoroutine
from threadctx._hosts.middleware import Middleware, Request, refuse_asgi

__all__ = ["GpuMiddleware"]


class GpuMiddleware(Middleware):
    """Runs each request or WebSocket on the least busy of `devices`, with its tasks and threads.

    It turns `inherit()` on for as long as it exists. CUDA starts with the first request.

    Equally busy GPUs are used round-robin, and one that is listed twice gets twice the share. "all"
    means the GPUs that the worker sees, and each gets its context with its first request. If a
    named GPU does not exist, every request raises DeviceError. A task or thread that outlives its
    request keeps the GPU, but no longer counts as a request.

    In Starlette, the middleware that was added last is the outermost. A `with gpu_context(...)`
    around a dependency's `yield` moves that request alone, until the dependency ends.

    For example:

        app = GpuMiddleware(app, devices="all")
    """

    def __init__(self, app: Callable[..., Awaitable[None]], devices: object = "all") -> None:
        super().__init__(app, devices)
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        if self._is_ending():
            return await refuse_asgi(scope, send)
        request = Request(self, scope.get("method", ""), scope.get("path", ""))
        request.is_judged &= scope["type"] == "http"
        try:
            await BoundCoroutine(request.gpu, self._serve(request, scope, receive, send))
        except BaseException as error:
            request.end(error)
            raise
        request.end()

    async def _serve(self, request: Request, scope: Any, receive: Any, send: Any) -> None:
        """The app may be a plain function that does some work before it returns an awaitable."""

        async def receive_watched() -> Any:
            message = await receive()
            if message["type"] == "http.disconnect" and not request.status:
                request.is_judged = False
            return message

        async def send_watched(message: Any) -> None:
            request.status = message.get("status", request.status)
            try:
                await send(message)
            except OSError:  # the client has left
                request.is_judged = False
                raise

        if request.is_judged:
            await self.app(scope, receive_watched, send_watched)
        else:
            await self.app(scope, receive, send)
