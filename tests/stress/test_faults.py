import contextlib
import itertools
import os
import random
import re
import signal
import threading

import pytest
from support import ROOT, cuda, in_fork, program

import threadctx
from threadctx import driver, gpu_context
from threadctx._driver import cuda_api
from threadctx._executors import private_streams
from threadctx._scope import entries
from threadctx._scope.contexts import for_context
from threadctx.integrations import wsgi
from threadctx.testing import inject_error

TABLE = (ROOT / "src" / "driver" / "loader.h").read_text()
CALLS = re.findall(r'X\(\w+, "(\w+)"', TABLE.partition("TC_GRAPH_CALLS")[0])  # not replay's
CALLS.remove("cuStreamGetGreenCtx")  # the simulator has no green contexts
# The first two cannot be made to fail, the third is for old drivers, and the fourth is an alias.
UNREACHED = {"cuGetErrorName", "cuGetErrorString", "cuCtxGetApiVersion", "cuDeviceGetUuid_v2"}
# The first cannot fail either, and the second is for PyCUDA's buffers.
UNREACHED |= {"cuThreadExchangeStreamCaptureMode", "cuPointerGetAttribute"}


def use_everything(private):
    cuda_api.describe_driver()
    with gpu_context(0), gpu_context(threadctx.devices()[1]):
        cuda_api.set_primary_schedule(1, 0)
        threadctx.capture()(driver.synchronize)()
        for_context(private)
        driver.get_device()
        private_streams.run_on_stream(
            lambda: (private_streams.order_submission(), driver.set_device(0)), (), {}
        )


@pytest.mark.simulated_gpus(2)
def test_a_failure_in_each_driver_call_leaves_the_thread_as_it_was():
    def trial(call, after, start_bound):
        """In a fork of a clean process, so that first-time calls are made again."""
        private = cuda.private()
        if start_bound:
            cuda.push(private)
        before = cuda.stack()
        busy_streams = inject_error("cuStreamQuery", 600, times=1000)
        idle_streams = contextlib.nullcontext()
        queries = idle_streams if call == "cuStreamQuery" else busy_streams
        with queries, inject_error(call, 999, after=after) as fault:
            try:
                use_everything(private)
            except threadctx.DriverError as error:
                assert error.code == 999
        assert (cuda.stack(), entries.is_bound()) == (before, False)
        use_everything(private)
        return fault.raised

    reached = set()
    for call, start_bound in itertools.product(CALLS, [False, True]):
        for after in itertools.count():
            outcome = in_fork(lambda: trial(call, after, start_bound))  # noqa: B023
            assert outcome in (0, 1), (call, after, start_bound, outcome)
            if not outcome:
                break
            reached.add(call)
    assert reached == set(CALLS) - UNREACHED


class Interrupt(BaseException):
    pass


def interrupt_entries_and_exits(rounds):
    """Each round enters and leaves scopes until a timer's handler raises."""

    def interrupt(*_):
        raise Interrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    delays, binding = random.Random(0), gpu_context(0)

    def block():
        with gpu_context("cuda1"):
            pass

    decorated = binding(block)
    decorated()
    for _ in range(rounds):
        with contextlib.suppress(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, 1e-4))
            while True:
                decorated()
                block()
        assert (cuda.stack(), entries.is_bound()) == ([], False)
    signal.signal(signal.SIGALRM, previous)


@pytest.mark.simulated_gpus(2)
@pytest.mark.timeout(400, method="thread")
def test_signals_during_entry_and_exit(scale):
    interrupt_entries_and_exits(3000 * scale)


@pytest.mark.simulated_gpus(4)
@pytest.mark.timeout(400, method="thread")
def test_a_signal_loses_no_seat(scale):
    def interrupt(*_):
        raise Interrupt

    signal.signal(signal.SIGALRM, interrupt)
    app, delays = wsgi.GpuMiddleware(lambda *_: [driver.get_device()]), random.Random(0)
    app({}, None)
    for _ in range(300 * scale):
        with contextlib.suppress(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, delays.uniform(2e-5, 2e-4))
            while True:
                app({}, None)
        assert sorted(app({}, None)[0] for _ in range(4)) == [0, 1, 2, 3]


@pytest.mark.pycuda
@pytest.mark.simulated_gpus(2)
@pytest.mark.timeout(400, method="thread")
def test_signals_with_an_adapter_at_work(scale):
    import pycuda.driver

    interrupt_entries_and_exits(3000 * scale)
    assert pycuda.driver.Context.get_current() is None


@pytest.mark.any_gpu
def test_fork_while_other_threads_are_in_scopes(scale):
    stop = threading.Event()

    def churn():
        threadctx.bind_thread(0)
        while not stop.is_set():
            with gpu_context(0):
                os.sched_yield()

    threads = [threading.Thread(target=churn) for _ in range(4)]
    driver.primary_context(0)
    for thread in threads:
        thread.start()
    try:
        for _ in range(20 * scale):
            assert isinstance(in_fork(gpu_context(0).__enter__), threadctx.ForkError)
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@pytest.mark.any_gpu
def test_exit_with_bound_daemon_threads(scale):
    source = """
        import threading, time
        from threadctx import bind_thread, gpu_context
        ready = threading.Barrier(9)
        def churn():
            bind_thread(0)
            ready.wait()
            while True:
                with gpu_context(0):
                    time.sleep(0)
        for _ in range(8):
            threading.Thread(target=churn, daemon=True).start()
        ready.wait()
        bind_thread(0)
    """
    assert [program(source).stderr for _ in range(5 * scale)] == [""] * 5 * scale
