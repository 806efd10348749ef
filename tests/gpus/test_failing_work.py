"""A GPU whose work keeps failing is set aside, and bad requests never bring that about."""

import asyncio
import contextlib
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until

from threadctx import GpuThreadPoolExecutor, driver, failing_gpus, gpu_context
from threadctx._gpus import assignment, health, outcomes
from threadctx._gpus.outcomes import Outcomes
from threadctx.integrations import asgi, wsgi

full = set()
OUT_OF_MEMORY = MemoryError("CUDA out of memory")


def work(is_bad):
    if is_bad:
        raise ValueError("a bad request")
    if (gpu := driver.get_device()) in full:
        raise MemoryError("CUDA out of memory")
    time.sleep(0.005)
    return gpu


def status_and_gpu(is_bad):
    """As a framework that catches errors does."""
    try:
        return 200, work(is_bad)
    except Exception:
        return 500, None


def call_asgi(app, messages=(), **scope):
    async def receive():
        return messages.pop()

    async def send(message):
        pass

    scope = {"type": "http", "method": "POST", "path": "/"} | scope
    asyncio.run(app(scope, receive, send))
    return scope.get("gpu")


def through_asgi(catches):
    async def inner(scope, receive, send):
        status, scope["gpu"] = (
            status_and_gpu(scope["bad"]) if catches else (200, work(scope["bad"]))
        )
        await send({"type": "http.response.start", "status": status})

    app = asgi.GpuMiddleware(inner)
    return lambda is_bad: call_asgi(app, bad=is_bad, path=f"/items/{random.randrange(10**9)}")


def through_wsgi(catches, streams=False):
    def inner(environ, start_response):
        status, gpu = status_and_gpu(environ["bad"]) if catches else (200, work(environ["bad"]))
        start_response(f"{status} Text", [])
        return [gpu]

    def streaming(environ, start_response):
        yield from inner(environ, start_response)

    def call(is_bad):
        body = app({"bad": is_bad}, lambda *_: None)
        with contextlib.closing(body) if streams else contextlib.nullcontext():
            return next(iter(body))

    app = wsgi.GpuMiddleware(streaming if streams else inner)
    return call


def through_a_thread_pool():
    pool = GpuThreadPoolExecutor(8, devices="all")
    return lambda is_bad: pool.submit(work, is_bad).result()


WAYS = {
    "asgi": lambda: through_asgi(catches=True),
    "wsgi": lambda: through_wsgi(catches=True),
    "thread pool": through_a_thread_pool,
    "asgi, raising": lambda: through_asgi(catches=False),
    "wsgi, raising": lambda: through_wsgi(catches=False),
    "wsgi, streaming": lambda: through_wsgi(catches=False, streams=True),
}
ways = pytest.mark.parametrize("way", list(WAYS)[:3])


def served(call, requests, callers=8):
    """How many requests each GPU has answered. None counts those that failed."""
    with ThreadPoolExecutor(callers) as clients:
        futures = [clients.submit(call, is_bad) for is_bad in requests]
    return Counter(None if future.exception() else future.result() for future in futures)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "count", [pytest.param(n, marks=pytest.mark.simulated_gpus(n)) for n in (4, 8)]
)
def test_a_full_gpu_fails_little_and_gets_its_share_again(way, count, caplog):
    call = WAYS[way]()
    full.add(1)
    assert served(call, [False] * 600)[None] < 30
    assert list(failing_gpus()) == [1]
    assert ("HTTP status 500" if way in ("asgi", "wsgi") else "out of memory") in failing_gpus()[1]
    full.clear()
    wait_until(lambda: served(call, [False] * 16)[1])
    assert served(call, [False] * 200)[1] > 200 / count / 2
    assert failing_gpus() == {}
    assert (caplog.text.count("is set aside"), caplog.text.count("works again")) == (1, 1)


@ways
@pytest.mark.simulated_gpus(4)
def test_a_single_caller_gets_away_from_a_full_gpu(way):
    full.add(0)
    assert served(WAYS[way](), [False] * 400, callers=1)[None] < 20


@pytest.mark.simulated_gpus(4)
def test_a_full_gpu_does_not_drain_a_thread_pools_queue():
    full.add(1)
    with GpuThreadPoolExecutor(8, devices="all") as pool:
        futures = [pool.submit(work, False) for _ in range(600)]
    assert sum(future.exception() is not None for future in futures) < 30


def at_random(share):
    return [each < share for each in map(random.Random(0).uniform, [0] * 400, [1] * 400)]


@ways
@pytest.mark.parametrize(
    ("requests", "callers"),
    [
        pytest.param(at_random(0.01), 8, id="1%"),
        pytest.param(at_random(0.5), 8, id="50%"),
        pytest.param([False, False, False, True] * 100, 8, id="every fourth"),
        pytest.param([False, False, False, True] * 30, 1, id="every fourth, one caller"),
        pytest.param([False] * 100 + [True] * 200 + [False] * 100, 8, id="a burst"),
    ],
)
@pytest.mark.simulated_gpus(4)
def test_bad_requests_set_nothing_aside(way, requests, callers, caplog):
    assert served(WAYS[way](), requests, callers)[None] == sum(requests)
    assert "is set aside" not in caplog.text


@pytest.mark.simulated_gpus(4)
def test_every_fourth_request_moves_on_even_if_requests_are_rare(caplog, monkeypatch):
    monkeypatch.setattr(outcomes, "MAX_REST", 0)
    served(WAYS["wsgi"](), [False, False, False, True] * 30, callers=1)
    assert "is set aside" not in caplog.text


@pytest.mark.parametrize("ending", [404, 503, "disconnect", "cancel", "reset"])
@pytest.mark.simulated_gpus(2)
def test_refusals_and_clients_that_leave_are_no_failures(ending, monkeypatch):
    async def inner(scope, receive, send):
        if ending == "disconnect":
            raise LookupError(await receive())
        if ending in ("cancel", "reset"):
            raise asyncio.CancelledError if ending == "cancel" else ConnectionResetError
        await send({"type": "http.response.start", "status": scope.get("status", ending)})

    failures = []
    monkeypatch.setattr(Outcomes, "failed", lambda _, gpu, error, kind: failures.append(error) or 0)
    app = asgi.GpuMiddleware(inner)
    with contextlib.suppress(LookupError, asyncio.CancelledError, ConnectionResetError):
        call_asgi(app, [{"type": "http.disconnect"}])
    ending = 500
    call_asgi(app)
    assert failures == ["HTTP status 500"]


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    for module in (health, outcomes):
        monkeypatch.setattr(module, "monotonic", lambda: now[0])
    return now


def rounds(seen, count, failing, gpus=range(4)):
    for gpu in list(gpus) * count:
        seen.failed(gpu, OUT_OF_MEMORY) if gpu in failing else seen.succeeded(gpu, 0.02)


@pytest.mark.simulated_gpus(4)
def test_delays_double_although_the_gpu_gives_a_context_and_does_other_work(clock, caplog):
    rounds(seen := Outcomes(), 20, failing={1})
    for delay in (1, 2, 4, 8):
        assert health.wait_for(1) == delay
        clock[0] += delay
        assert assignment.is_working(gpu_context(1))
        seen.succeeded(1, 0.001, "a health check")
        assert "MemoryError: CUDA out of memory" in failing_gpus()[1]
        rounds(seen, 1, failing={1})
    seen.succeeded(1, 0.02)  # too early
    assert list(failing_gpus()) == [1]
    clock[0] += 16
    seen.succeeded(1, 0.02)
    assert failing_gpus() == {}
    assert (caplog.text.count("is set aside"), caplog.text.count("works again")) == (1, 1)


@pytest.mark.simulated_gpus(4)
def test_a_gpu_is_no_longer_listed_long_after_the_failing_work_has_stopped(clock):
    rounds(Outcomes(), 20, failing={1})
    assert list(failing_gpus()) == [1]
    clock[0] += 2 * health.MAX_DELAY
    assert (assignment.is_working(gpu_context(1)), failing_gpus()) == (True, {})


@pytest.mark.fresh_process
def test_several_gpus_are_set_aside_but_never_the_last(clock):
    rounds(seen := Outcomes(), 30, failing={0, 1, 2})
    assert list(failing_gpus()) == [0, 1, 2]
    rounds(seen, 100, failing={3})  # work that had started on the others still succeeds
    assert list(failing_gpus()) == [0, 1, 2]


@pytest.mark.fresh_process
def test_a_failure_rests_as_long_as_a_success_takes_and_few_kinds_are_kept(clock):
    seen = Outcomes()
    assert 0.01 <= seen.failed(0, OUT_OF_MEMORY) <= 0.04
    for kind in range(1000):
        seen.succeeded(1, 0.1)
        seen.succeeded(1, 60, kind)
    assert 0.1 <= seen.failed(0, OUT_OF_MEMORY) <= 0.4
    assert (seen.failed(0, OUT_OF_MEMORY, 999), len(seen._kinds)) == (1, outcomes.MAX_KINDS)
