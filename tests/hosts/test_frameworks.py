"""Each framework's handlers, bodies, background work and WebSockets keep the request's GPU."""

import asyncio
import contextlib
import json
import sys

import pytest
from support.followed import run_on, watch
from support.servers import free_port

from threadctx import gpu_context
from threadctx.driver import get_device
from threadctx.integrations import asgi, wsgi

pytestmark = [pytest.mark.web, pytest.mark.simulated_gpus(4)]
loops = pytest.mark.parametrize("loop", ["asyncio", "uvloop"])

seen = {}  # a request's number -> {step: GPU}


def note(number, step):
    seen.setdefault(int(number), {})[step] = get_device()
    return "ok"


async def note_async(number, step):
    await asyncio.sleep(0.005)
    note(number, step)
    await asyncio.create_task(asyncio.to_thread(note, number, f"{step}'s thread"))
    return "ok"


async def chunks(number):
    yield "first"
    yield await note_async(number, "body")


def starlette_app():
    from starlette.applications import Starlette
    from starlette.background import BackgroundTask
    from starlette.middleware import Middleware
    from starlette.middleware.base import BaseHTTPMiddleware
    from starlette.responses import StreamingResponse
    from starlette.routing import Route, WebSocketRoute

    def respond(number):
        return StreamingResponse(chunks(number), background=BackgroundTask(note, number, "later"))

    def sync_view(request):
        note(request.path_params["n"], "view")
        return respond(request.path_params["n"])

    async def async_view(request):
        await note_async(request.path_params["n"], "view")
        return respond(request.path_params["n"])

    async def socket(link):
        await link.accept()
        await link.send_text(await note_async(await link.receive_text(), "socket"))
        await link.close()

    routes = [Route("/sync/{n}", sync_view), Route("/async/{n}", async_view)]
    between = Middleware(BaseHTTPMiddleware, dispatch=lambda request, go_on: go_on(request))
    return Starlette(routes=[*routes, WebSocketRoute("/socket/{n}", socket)], middleware=[between])


def quart_app():
    import quart

    app = quart.Quart(__name__)

    @app.get("/sync/<n>")
    def sync_view(n):
        return note(n, "view")

    @app.get("/async/<n>")
    async def async_view(n):
        await note_async(n, "view")
        app.add_background_task(note, n, "later")
        return chunks(n)

    @app.websocket("/socket/<n>")
    async def socket(n):
        await quart.websocket.send(await note_async(await quart.websocket.receive(), "socket"))

    return app


def litestar_app():
    import litestar
    from litestar.background_tasks import BackgroundTask
    from litestar.response import Stream

    @litestar.get("/sync/{n:int}", sync_to_thread=True)
    def sync_view(n: int) -> str:
        return note(n, "view")

    @litestar.get("/async/{n:int}")
    async def async_view(n: int) -> Stream:
        await note_async(n, "view")
        return Stream(chunks(n), background=BackgroundTask(note, n, "later"))

    @litestar.websocket("/socket/{n:int}")
    async def link(socket: litestar.WebSocket) -> None:
        await socket.accept()
        await socket.send_text(await note_async(await socket.receive_text(), "socket"))
        await socket.close()

    return litestar.Litestar([sync_view, async_view, link])


def plain_middleware(get_response):
    return lambda request: get_response(request)


def async_middleware(get_response):
    async def handle(request):
        return await get_response(request)

    return handle


async_middleware.async_capable, async_middleware.sync_capable = True, False


def set_up_django(middleware):
    from django.conf import settings
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import path

    async def async_view(request, n):
        await note_async(n, "view")
        return HttpResponse() if "wsgi.input" in request.META else StreamingHttpResponse(chunks(n))

    sys.modules[__name__].urlpatterns = [
        path("sync/<n>", lambda request, n: HttpResponse(note(n, "view"))),
        path("async/<n>", async_view),
    ]
    names = [f"{__name__}.{name}" for name in middleware]
    settings.configure(ROOT_URLCONF=__name__, MIDDLEWARE=names, ALLOWED_HOSTS=["*"])


@contextlib.asynccontextmanager
async def serving(inner):
    import aiohttp
    import uvicorn

    async def app(scope, receive, send):
        if "path" in scope:
            note(scope["path"].rpartition("/")[2], "given")
        await inner(scope, receive, send)

    config = uvicorn.Config(asgi.GpuMiddleware(app, "1,2,3"), port=free_port(), log_level="error")
    server = uvicorn.Server(config)
    task = asyncio.create_task(server.serve())
    while not (server.started or task.done()):
        await asyncio.sleep(0.01)
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{config.port}") as client:
            yield client
    finally:
        server.should_exit = True
        await task


def check_requests(loop, app, kinds):
    async def ask(client, number):
        path = f"/{kinds[number % len(kinds)]}/{number}"
        if "socket" in path:
            async with client.ws_connect(path) as link:
                await link.send_str(str(number))
                assert await link.receive_str() == "ok"
        else:
            async with client.get(path) as response:
                assert (await response.text()).endswith("ok")
        assert get_device() is None

    async def main():
        async with serving(app) as client:
            await asyncio.gather(*(ask(client, number) for number in range(30)))

    run_on(loop, main())
    return check_seen()


def check_seen():
    assert [steps for steps in seen.values() if len(set(steps.values())) > 1] == []
    assert {steps["given"] for steps in seen.values()} == {1, 2, 3}
    return {step for steps in seen.values() for step in steps}


@loops
@pytest.mark.parametrize("make", [starlette_app, quart_app, litestar_app])
def test_asgi_frameworks(loop, make):
    steps = check_requests(loop, make(), ["sync", "async", "socket"])
    assert steps > {"view", "view's thread", "body", "later", "socket"}


MIDDLEWARE = [[], ["plain_middleware"], ["async_middleware", "plain_middleware"]]


@loops
@pytest.mark.parametrize("middleware", MIDDLEWARE, ids=len)
def test_django_behind_the_asgi_middleware(loop, middleware):
    from django.core.asgi import get_asgi_application

    set_up_django(middleware)
    assert check_requests(loop, get_asgi_application(), ["sync", "async"]) > {"view", "body"}


@pytest.mark.parametrize("middleware", MIDDLEWARE, ids=len)
def test_django_behind_the_wsgi_middleware(middleware):
    from django.core.wsgi import get_wsgi_application
    from werkzeug.test import Client

    set_up_django(middleware)
    inner = get_wsgi_application()

    def app(environ, start_response):
        note(environ["PATH_INFO"].rpartition("/")[2], "given")
        return inner(environ, start_response)

    client = Client(wsgi.GpuMiddleware(app, "1,2,3"))
    for number in range(6):
        path = f"/{('sync', 'async')[number % 2]}/{number}"
        assert client.get(path, buffered=True).status_code == 200
    assert check_seen() > {"view", "view's thread"}


@loops
def test_scopes_in_aiohttps_handlers(loop):
    from aiohttp import test_utils, web

    async def handle(request):
        with gpu_context(request.query["gpu"]):
            inside = await watch() | await asyncio.create_task(watch())
        return web.json_response([*inside, *await watch()])

    async def ask(client, gpu):
        async with client.get("/", params={"gpu": gpu}) as response:
            return json.loads(await response.text()), get_device()

    async def main():
        app = web.Application()
        app.add_routes([web.get("/", handle)])
        async with test_utils.TestClient(test_utils.TestServer(app, host="127.0.0.1")) as client:
            return await asyncio.gather(*(ask(client, n % 4) for n in range(40)))

    assert run_on(loop, main()) == [([n % 4, None], None) for n in range(40)]


def test_a_scope_lasts_from_one_notebook_cell_to_another():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    cells = [
        "scope = gpu_context(1); scope.__enter__()",
        "assert driver.get_device() == 1",
        "await asyncio.sleep(0.01); assert await asyncio.to_thread(driver.get_device) == 1",
        "scope.__exit__(None, None, None)",
        "assert driver.get_device() is None",
    ]
    first = "import asyncio; from threadctx import bind_thread, driver, gpu_context, inherit"
    bound = ['bind_thread("cuda1")', *cells[1:3]]
    try:
        for cell in (first, *cells, "inheritance = inherit()", *cells, *bound):
            reply = client.execute_interactive(cell, timeout=60)["content"]
            assert (cell, reply["status"]) == (cell, "ok")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
