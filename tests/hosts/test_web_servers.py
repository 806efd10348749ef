"""The middleware under real servers, on loopback."""

import contextlib
import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until, write
from support.servers import free_port, get, running
from support.web import ask, load

pytestmark = pytest.mark.web

FOR_EVER = "?chunks=1000000000"
FASTAPI = {
    "paths": [
        *("/sync", "/tasks", "/background", "/async-block", "/sync-block", "/error"),
        *("/async-stream", "/sync-stream"),
    ],
    "endless_paths": ["/async-stream" + FOR_EVER, "/sync-stream" + FOR_EVER],
}
FLASK = {"paths": ["/sync", "/tasks", "/error", "/stream"], "endless_paths": ["/stream" + FOR_EVER]}
KINDS_OF_STEP = {"fastapi": 21, "flask": 9}


@contextlib.contextmanager
def serving(folder, server, *options, **env):
    port = free_port()
    address = {
        # A client on a loaded machine may be slow to use its connection again.
        "uvicorn": ["--port", port, "--no-access-log", "--timeout-keep-alive", 600],
        "gunicorn": ["-b", f"127.0.0.1:{port}", "--keep-alive", 600, "--timeout", 600],
    }[server]
    command = [sys.executable, "-m", server, *address, *options]
    with running(*command, folder=folder, port=port, env={"HOME": str(folder), **env}) as process:
        yield port
        assert "StackRepairedWarning" not in process.output()
        assert "Traceback" not in process.output()


def fastapi(folder, *options, **env):
    return serving(folder, "uvicorn", *options, "support.web.fastapi_app:app", **env)


def flask(folder, *options, **env):
    options = options or ("--threads", 16, "--preload")
    return serving(folder, "gunicorn", *options, "support.web.flask_app:app", **env)


def at_rest(port):
    wait_until(lambda: not ask(port, "/ledger")[1]["open"])
    return ask(port, "/ledger")[1]


def check_under_load(port, traffic, gpus, requests):
    assert not at_rest(port)["started"]
    # One after another, so that a slow first load cannot tilt the split.
    assert [ask(port, "/sync")[1] for _ in gpus] == gpus
    load(port, **traffic, requests=requests // 5)
    warm = at_rest(port)
    load(port, **traffic, requests=requests - requests // 5)
    ledger = at_rest(port)
    print(ledger, "blocks when warm:", warm["blocks"])
    assert ledger["wrong"] == {}
    assert ledger["loads"] == ledger["contexts"] == gpus
    served = [ledger["served"][str(gpu)] for gpu in gpus]
    assert 0.96 * requests <= sum(served) - len(gpus) <= requests  # a dropped one may not arrive
    assert max(served) - min(served) < 4 * requests**0.5

    def turns():  # a GPU that was not given back would miss its turn
        return sorted((at_rest(port), ask(port, "/sync")[1])[1] for _ in gpus)

    wait_until(lambda: turns() == gpus, 30)
    return ledger, ledger["blocks"] - warm["blocks"]


@pytest.mark.simulated_gpus(4)
@pytest.mark.parametrize(("start", "traffic"), [(fastapi, FASTAPI), (flask, FLASK)])
def test_ten_thousand_requests(tmp_path, start, traffic):
    with start(tmp_path, DEVICES="1,2,3") as port:
        ledger, growth = check_under_load(port, traffic, [1, 2, 3], 10_000)
    assert len(ledger["steps"]) == KINDS_OF_STEP[start.__name__]
    assert growth < 4000  # 8,000 requests that kept one object each would pass it


@pytest.mark.real_gpus
@pytest.mark.parametrize(("start", "traffic"), [(fastapi, FASTAPI), (flask, FLASK)])
def test_with_torch(tmp_path, start, traffic):
    with start(tmp_path, DEVICES="1,2", WITH_TORCH="1") as port:
        check_under_load(port, traffic, [1, 2], 1000)


@pytest.mark.simulated_gpus(4)
def test_the_standard_loop_and_websockets(tmp_path):
    from websockets.sync.client import connect

    with fastapi(tmp_path, "--loop", "asyncio", "--http", "h11", DEVICES="0,1,3") as port:
        check_under_load(port, FASTAPI, [0, 1, 3], 500)
        with contextlib.ExitStack() as stack:
            address = f"ws://127.0.0.1:{port}/socket"
            links = [stack.enter_context(connect(address, proxy=None)) for _ in range(2)]
            held = {(link.send("?"), json.loads(link.recv()))[1] for link in links * 3}
            assert len(held) == 2
            assert ask(port, "/sync")[1] not in held
        ledger = at_rest(port)
        assert (ledger["wrong"], ledger["steps"]["socket"]) == ({}, 12)


@pytest.mark.gevent
@pytest.mark.simulated_gpus(4)
def test_flask_on_gevent_workers(tmp_path):
    traffic = {**FLASK, "paths": ["/sync", "/error", "/stream"]}
    with flask(tmp_path, "-k", "gevent", DEVICES="1,2,3") as port:
        check_under_load(port, traffic, [1, 2, 3], 500)


@pytest.mark.gevent
@pytest.mark.simulated_gpus(2)
def test_gunicorns_hooks_serve_every_greenlet_and_a_preloaded_model_loads_once(tmp_path):
    source = """
        import json, time
        from threadctx import driver, gpu_context, load_once
        loads = []

        @load_once
        def model():
            loads.append(driver.get_device())
            while len(waiting) < 8:
                time.sleep(0.01)

        waiting = []

        def app(environ, start_response):
            waiting.append(1)
            model()
            with gpu_context(0):
                time.sleep(0.01)
            start_response("200 OK", [])
            return [json.dumps([driver.get_device(), loads]).encode()]
    """
    write(tmp_path / "app.py", source)
    options = ["-c", "python:threadctx.integrations.gunicorn", "-k", "gevent", "--preload"]
    with serving(tmp_path, "gunicorn", *options, "app:app") as port, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, [port] * 8, "/" * 8)) == [(200, [0, [0]])] * 8


@pytest.mark.simulated_gpus(3)
def test_the_example_reloads_without_failing_a_request(tmp_path):
    weights, done = write(tmp_path / "weights", "2"), threading.Event()

    def predict():
        status, answer = ask(port, "/predict?x=3")
        assert (status, answer["model_on"]) == (200, answer["ran_on"])
        return answer["ran_on"], answer["y"]

    def keep_asking():
        while not done.is_set():
            assert predict()[1] in (6, 15)

    def on_each_gpu(y):
        seen = {}
        wait_until(lambda: seen.update([predict()]) or len(seen) == 3)
        assert seen == dict.fromkeys(range(3), y)

    with serving(tmp_path, "uvicorn", "fastapi_service:app", WEIGHTS=str(weights)) as port:
        on_each_gpu(6)
        with ThreadPoolExecutor(4) as pool:
            clients = [pool.submit(keep_asking) for _ in range(4)]
            try:
                for text, status, y in [("spoilt", 409, 6), ("5", 200, 15)]:
                    weights.write_text(text)
                    assert ask(port, "/reload", "POST")[0] == status
                    on_each_gpu(y)
            finally:
                done.set()
        assert [client.exception() for client in clients] == [None] * 4


SPOILABLE = """
    import asyncio, os
    from pathlib import Path
    from fastapi import FastAPI
    from support import cuda
    from support.sticky_errors import cause_sticky_error
    from threadctx.integrations import asgi, wsgi

    api = FastAPI()
    api.add_middleware(asgi.GpuMiddleware)

    @api.get("/cause_sticky_error")
    def spoil():
        if os.environ["WITH_TORCH"]:
            import torch
            torch.arange(10, device="cuda")[torch.tensor([99], device="cuda")].item()
        cause_sticky_error()

    @api.get("/slow")
    async def slow():
        Path("started").touch()
        while not os.path.exists("released"):
            await asyncio.sleep(0.01)
        return "finished"

    @api.get("/")
    def allocate():
        cuda.alloc()
        return os.getpid()

    @wsgi.GpuMiddleware
    def plain(environ, start_response):
        answer = {"/": allocate, "/cause_sticky_error": spoil}[environ["PATH_INFO"]]()
        start_response("200 OK", [])
        return [str(answer or 0).encode()]
"""


def get_or_none(port):
    with contextlib.suppress(OSError):
        return get(port)


@pytest.mark.parametrize(
    "server",
    [
        *(pytest.param(each, marks=pytest.mark.simulated_gpus(2)) for each in ("asgi", "wsgi")),
        pytest.param("real", marks=pytest.mark.real_gpu),
    ],
)
def test_a_spoilt_worker_answers_503_and_is_replaced(tmp_path, server):
    write(tmp_path / "spoilable.py", SPOILABLE)
    port, env = free_port(), {"HOME": str(tmp_path), "WITH_TORCH": "1" * (server == "real")}
    app = ["-k", "uvicorn.workers.UvicornWorker", "spoilable:api"]
    app = ["--threads=2", "spoilable:plain"] if server == "wsgi" else app
    command = [sys.executable, "-m", "gunicorn", "-t", 120, "-b", f"127.0.0.1:{port}", *app]
    with running(*command, folder=tmp_path, port=port, env=env), ThreadPoolExecutor() as client:
        first = get(port)
        if server != "wsgi":
            slow = client.submit(get, port, "/slow")
            wait_until((tmp_path / "started").exists)
        get(port, "/cause_sticky_error")
        assert get(port) == 503
        if server != "wsgi":
            time.sleep(1.5)
            assert get(port) == 503
            (tmp_path / "released").touch()
            assert slow.result() == "finished"
        answers = []
        wait_until(lambda: answers.append(get_or_none(port)) or answers[-1] not in (None, 503))
        assert answers[-1] not in (first, 500)
