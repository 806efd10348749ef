"""One GPU for each request of a WSGI application: `app.wsgi_app = GpuMiddleware(app.wsgi_app)`."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

from threadctx._follow.pausing import PausedScopes
from threadctx._hosts.middleware import Middleware, Request, refuse_wsgi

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
            return refuse_wsgi(start_response)
        request = Request(self, environ.get("REQUEST_METHOD", ""), environ.get("PATH_INFO", ""))
        if request.is_judged:
            start_response = partial(_note_status, request, start_response)
        scope = PausedScopes(request.gpu)
        try:
            body = scope.call(self.app, environ, start_response)
        except BaseException as error:
            request.end(error)
            raise
        if type(body) in (list, tuple) or _is_file(body, environ):
            request.end()
            return body  # nothing runs later, and servers have quick ways with these
        request.look_for_sticky_error()
        return _Body(body, scope, request)


def _note_status(request: Request, start: Any, status: str, *args: Any, **kwargs: Any) -> Any:
    write = start(status, *args, **kwargs)
    request.status = int(status[:3])
    return write


def _is_file(body: object, environ: dict[str, Any]) -> bool:
    return type(body) is environ.get("wsgi.file_wrapper") and isinstance(
        getattr(body, "filelike", None), (io.BufferedReader, io.FileIO)
    )


class _Body:
    def __init__(self, body: Iterable[bytes], scope: PausedScopes, request: Request) -> None:
        self._body, self._scope, self._request = body, scope, request
        self._chunks: Iterator[bytes] = chain.from_iterable([body])  # calls iter() in the scope
        self._is_closed = False

    def __iter__(self) -> Iterator[bytes]:
        return self

    def __next__(self) -> bytes:
        try:
            chunk = self._scope.call(next, self._chunks, _END)
        except BaseException as error:
            self._request.judge(error)
            raise
        if chunk is _END:
            raise StopIteration
        return chunk  # type: ignore[no-any-return]

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            try:
                self._scope.call(self._close_body)
            finally:
                self._request.end()
                self._close_body()  # even if its GPU could not be had

    __del__ = close  # for middleware further out that forgets to

    def _close_body(self) -> None:
        body, self._body, self._chunks = self._body, (), iter(())
        if hasattr(body, "close"):
            body.close()
