"""One GPU for each request of an ASGI application: `app.add_middleware(GpuMiddleware)`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from threadctx._follow.generators import BoundCoroutine
from threadctx._hosts.middleware import REFUSAL, REFUSAL_HEADERS, Middleware, Request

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
            return await _refuse(scope, send)
        gpus = self._gpus or self._start()
        gpu, ticket = gpus.take()
        try:
            if gpus.outcomes and scope["type"] == "http":
                request = Request(gpus, gpu, scope.get("method", ""), scope.get("path", ""))
                await BoundCoroutine(gpu, self._serve_watched(request, scope, receive, send))
            else:
                await BoundCoroutine(gpu, self._serve(scope, receive, send))
        finally:
            del ticket  # an error's traceback would keep it
            self._end_after_sticky_error(gpu)

    async def _serve(self, scope: Any, receive: Any, send: Any) -> None:
        """The app may be a plain function that does some work before it returns an awaitable."""
        await self.app(scope, receive, send)

    async def _serve_watched(self, request: Request, scope: Any, receive: Any, send: Any) -> None:
        async def receive_watched() -> Any:
            message = await receive()
            if message["type"] == "http.disconnect" and not request.status:
                request.is_over = True
            return message

        async def send_watched(message: Any) -> None:
            request.status = message.get("status", request.status)
            try:
                await send(message)
            except OSError:  # the client has left
                request.is_over = True
                raise

        try:
            await self.app(scope, receive_watched, send_watched)
        except BaseException as error:
            request.end(error)
            raise
        request.end()


async def _refuse(scope: Any, send: Any) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": 1013})  # "try again later"
        return
    headers = [(name.encode(), value.encode()) for name, value in REFUSAL_HEADERS]
    headers += [(b"connection", b"close")] * (scope.get("http_version") == "1.1")
    await send({"type": "http.response.start", "status": 503, "headers": headers})
    await send({"type": "http.response.body", "body": REFUSAL})
