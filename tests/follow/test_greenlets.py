"""Scopes under the real gevent and eventlet. Patching comes first, so each is a program."""

import textwrap

import pytest
from support import program

from threadctx.testing import simulated_env

pytestmark = pytest.mark.gevent

LIBRARIES = {
    "gevent": """
        from gevent import monkey, sleep, spawn
        monkey.patch_all()
        result = lambda greenlet: greenlet.get()
    """,
    "eventlet": """
        from eventlet import monkey_patch, sleep, spawn
        monkey_patch()
        result = lambda greenlet: greenlet.wait()
    """,
}
COMMON = """
    import threading, warnings
    from support import cuda
    warnings.simplefilter("error", threadctx.StackRepairedWarning)

    def watch(pauses=5):
        return {(sleep(0), get_device())[1] for _ in range(pauses)}

    def together(*functions):
        return [result(each) for each in [spawn(function) for function in functions]]
"""


@pytest.fixture(params=LIBRARIES)
def run(request):
    def run(source, before=""):
        start = "import threadctx\nfrom threadctx import *\nget_device = driver.get_device"
        parts = [start, before, LIBRARIES[request.param], COMMON, source]
        done = program("\n".join(map(textwrap.dedent, parts)), env=simulated_env(4))
        assert "Traceback" not in done.stderr

    return run


def test_scopes_pause_with_their_greenlet(run):
    run("""
        import greenlet
        switches = []
        greenlet.settrace(lambda *event: switches.append(event))

        def block():
            with gpu_context(1):
                with gpu_context(2):
                    inner = watch()
                subroutine = {greenlet.greenlet(get_device).switch()}
                return inner, subroutine, together(watch), watch(9)

        def generator():
            return set().union(*gpu_context(3)(lambda: (watch() for _ in range(3)))())

        def on_no_gpu():
            with gpu_context("cpu"):
                return watch(2)

        seen = together(on_no_gpu, on_no_gpu, block, gpu_context(0)(watch), generator, watch)
        assert seen == [{None}, {None}, ({2}, {1}, [{1}], {1}), {0}, {3}, {None}], seen
        bystander = spawn(watch, 20)
        with gpu_context(1):
            assert together(watch, gpu_context(2)(watch)) == [{1}, {2}]
        assert (result(bystander), cuda.stack()) == ({None}, [])
        assert len(switches) > 100
    """)


def test_a_killed_greenlet_cleans_up_on_its_gpu(run):
    run("""
        seen = []

        def wait():
            with gpu_context(1):
                try:
                    sleep(600)
                finally:
                    seen.append(get_device())

        victim = spawn(wait)
        sleep(0)
        with gpu_context(2):
            victim.kill()
            assert (watch(), seen) == ({2}, [1])
        assert cuda.stack() == []
    """)


def test_a_threads_binding_serves_its_greenlets_and_green_threads_have_their_own(run):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        meet = threading.Barrier(2, timeout=60)

        def work(_):
            meet.wait()
            return watch()

        assert together(watch, gpu_context(1)(watch)) == [{3}, {1}]
        for pool in (
            GpuThreadPoolExecutor(2, devices=[0, 1]),
            ThreadPoolExecutor(2, initializer=make_initializer([0, 1])),
        ):
            with pool:
                assert sorted(map(tuple, pool.map(work, range(2)))) == [(0,), (1,)]
        for pool in (ThreadPoolExecutor(1), GpuThreadPoolExecutor(1)):
            with pool:
                seen = [gpu_context(n)(pool.submit)(watch).result() for n in (1, 2, "cpu")]
                assert seen == [{1}, {2}, {3}], seen
        assert (together(watch), cuda.stack()) == ([{3}], [cuda.primary(3)])
        together(lambda: bind_thread(2))
        assert (together(watch), cuda.stack()) == ([{2}], [cuda.primary(2)])
    """
    run(source, before="bind_thread(3); inherit_in_threads()")


def test_a_scope_that_was_open_before_the_import(run):
    source = """
        assert together(gpu_context(1)(watch), watch) == [{1}, {2}]
        assert get_device() == 2
        scope.__exit__(None, None, None)
        assert cuda.stack() == []
    """
    run(source, before="scope = gpu_context(2).__enter__()")


def test_load_once_that_was_made_and_used_before_patching(run):
    before = """
        import time
        loads = []

        @load_once
        def model():
            loads.append(1)
            time.sleep(0.05)
            return 1 / (len(loads) - 1)

        try:
            model()
        except ZeroDivisionError:
            pass
    """
    run("assert together(*[model] * 8) == [1] * 8", before=before)
