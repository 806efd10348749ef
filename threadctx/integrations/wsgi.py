"""One GPU for each request of a WSGI application: `app.wsgi_app = GpuMiddleware(app.wsgi_app)`."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from threadctx._follow.pausing import PausedScopes
from threadctx._hosts.middleware import REFUSAL, REFUSAL_HEADERS, Middleware, Request

__all__ = ["GpuMiddleware"]

_END = object()


class GpuMiddleware(Middleware):
    """Runs each request on the least busy of `devices`, until its body is closed.

    It turns `inherit()` on for as long as it exists. CUDA starts with the first request.
    It works on threads and on gevent, and chooses GPUs as the ASGI middleware does.

    For example:

        app = GpuMiddleware(app, devices="all")
    """

    def __init__(self, app: Callable[..., Iterable[bytes]], devices: object = "all") -> None:
        super().__init__(app, devices)
        self.app = app

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        if self._is_ending():
            start_response("503 Service Unavailable", list(REFUSAL_HEADERS))
            return [REFUSAL]
        gpus, request = self._gpus or self._start(), None
        gpu, ticket = gpus.take()
        try:
            if gpus.outcomes:
                method, path = environ.get("REQUEST_METHOD", ""), environ.get("PATH_INFO", "")
                request = Request(gpus, gpu, method, path)
                start_response = partial(_note_status, request, start_response)
            scope = PausedScopes(gpu)
            body = scope.call(self.app, environ, start_response)
            if type(body) in (list, tuple) or _is_file(body, environ):
                if request:
                    request.end()
                return body  # nothing runs later, and servers have quick ways with these
            return _Body(body, scope, ticket, partial(self._end_after_sticky_error, gpu), request)
        except BaseException as error:
            if request:
                request.end(error)
            raise
        finally:
            del ticket  # an error's traceback would keep it
            self._end_after_sticky_error(gpu)


def _note_status(request: Request, start: Any, status: str, *args: Any, **kwargs: Any) -> Any:
    write = start(status, *args, **kwargs)
    request.status = int(status[:3])
    return write


def _is_file(body: object, environ: dict[str, Any]) -> bool:
    return type(body) is environ.get("wsgi.file_wrapper") and isinstance(
        getattr(body, "filelike", None), (io.BufferedReader, io.FileIO)
    )


class _Body:
    def __init__(
        self,
        body: Iterable[bytes],
        scope: PausedScopes,
        ticket: object,
        on_close: Callable[[], None],
        request: Request | None,
    ) -> None:
        self._body, self._scope, self._ticket, self._on_close = body, scope, ticket, on_close
        self._chunks: Iterator[bytes] | None = None
        self._request = request

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        try:
            chunk = self._scope.call(self._next_chunk)
        except BaseException as error:
            if self._request:
                self._request.end(error)
            raise
        if chunk is _END:
            raise StopIteration
        return chunk  # type: ignore[no-any-return]

    def _next_chunk(self) -> Any:
        if self._chunks is None:
            self._chunks = iter(self._body)
        return next(self._chunks, _END)

    def close(self) -> None:
        if self._ticket is not None:
            try:
                self._scope.call(self._close_body)
            finally:
                if self._request:
                    self._request.end()
                self._ticket = None
                self._on_close()
                self._close_body()  # even if its GPU could not be had

    __del__ = close  # for middleware further out that forgets to

    def _close_body(self) -> None:
        body, self._body, self._chunks = self._body, (), None
        if hasattr(body, "close"):
            body.close()
