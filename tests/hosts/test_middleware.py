"""The middleware called directly, for what is hard to arrange through a server."""

import asyncio
import gc
import os
import wsgiref.util

import pytest
from support import cuda, in_fork, on_thread, wait_until

import threadctx
from threadctx import DeviceError, gpu_context
from threadctx.driver import get_device
from threadctx.integrations import asgi, wsgi


async def asgi_app(scope, receive, send):
    scope["gpu"] = get_device()
    if "wait" in scope:
        await scope["wait"]


def asgi_request(app, **more):
    scope = {"type": "http", **more}
    asyncio.run(app(scope, None, None))
    return scope["gpu"]


def wsgi_app(environ, start_response):
    environ["gpu"] = get_device()
    return environ.get("body", list)()


def wsgi_request(app):
    app(environ := {}, None)
    return environ["gpu"]


KINDS = [(asgi, asgi_app, asgi_request), (wsgi, wsgi_app, wsgi_request)]


@pytest.mark.simulated_gpus(3)
def test_cuda_starts_in_the_worker_which_may_see_other_gpus():
    for module, inner, request in KINDS:
        app = module.GpuMiddleware(inner, " All ")

        def worker(app=app, request=request):
            os.environ["CUDA_VISIBLE_DEVICES"] = "2,1"
            return [request(app) for _ in range(4)]

        assert in_fork(worker) == [0, 1, 0, 1]
        assert request(module.GpuMiddleware(inner, "cpu")) is None
    assert asgi_request(asgi.GpuMiddleware(asgi_app), type="lifespan") is None
    assert not threadctx.cuda_initialized()


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_choosing_devices():
    for module, inner, request in KINDS:
        app = module.GpuMiddleware(inner, iter(["cuda1", 2, 2]))
        assert [request(app) for _ in range(6)] == [1, 2, 2] * 2
        app = module.GpuMiddleware(inner, "0, 7")
        for _ in range(2):
            with pytest.raises(DeviceError, match="no GPU number 7"):
                request(app)
        for devices in ([], b"0", None):
            with pytest.raises(DeviceError):
                module.GpuMiddleware(inner, devices)
        with pytest.raises(TypeError, match="wraps an application"):
            module.GpuMiddleware("all")
    del app
    gc.collect()
    assert gpu_context(1)(on_thread)(get_device) is None  # inheritance went with the middleware


@pytest.mark.simulated_gpus(3)
def test_asgi_takes_the_least_busy_gpu_and_always_gives_it_back():
    app = asgi.GpuMiddleware(asgi_app)

    async def begin():
        scope = {"type": "websocket", "wait": asyncio.get_running_loop().create_future()}
        scope["task"] = asyncio.ensure_future(app(scope, None, None))
        await asyncio.sleep(0)
        return scope

    async def main():
        held = [await begin() for _ in range(3)]
        assert [scope["gpu"] for scope in held] == [0, 1, 2]
        for end in (
            lambda scope: scope["wait"].set_result(None),
            lambda scope: scope["wait"].set_exception(OSError()),
            lambda scope: scope["task"].cancel(),
        ):
            for gpu in (1, 0):
                end(held[gpu])
                await asyncio.gather(held[gpu]["task"], return_exceptions=True)
                held[gpu] = await begin()
                assert (held[gpu]["gpu"], cuda.stack()) == (gpu, [])

    asyncio.run(main())


@pytest.mark.simulated_gpus(3)
def test_wsgi_keeps_the_gpu_until_the_body_is_closed():
    app, seen = wsgi.GpuMiddleware(wsgi_app, [1, 2]), []

    def chunks():
        try:
            with gpu_context(0):
                yield get_device()
            yield get_device()
        finally:
            seen.append(get_device())

    def free_gpus():
        return {wsgi_request(app) for _ in range(4)}

    body = app({"body": chunks}, None)
    assert (next(iter(body)), cuda.stack(), free_gpus()) == (0, [], {2})
    assert (on_thread(next, body), free_gpus()) == (1, {2})
    body.close(), body.close()
    assert (seen, free_gpus()) == ([1], {1, 2})

    next(forgotten := app(environ := {"body": chunks}, None))
    del forgotten
    assert (seen[1:], free_gpus()) == ([environ["gpu"]], {1, 2})
    with pytest.raises(ZeroDivisionError):
        app({"body": lambda: 1 / 0}, None)
    wait_until(lambda: free_gpus() == {1, 2})  # a failure counts as load for a moment

    with open(__file__, "rb") as file:  # a server sends its own wrapper with sendfile
        wrapped = wsgiref.util.FileWrapper(file)
        assert app({"body": lambda: wrapped, "wsgi.file_wrapper": type(wrapped)}, None) is wrapped
    assert free_gpus() == {1, 2}
