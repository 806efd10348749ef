import os
import sys

import pytest

HEADER = """
import os, sys
import pytest
import threadctx
from threadctx import driver, gpu_context
"""


@pytest.fixture
def run(pytester):
    def outcomes(source, *options):
        pytester.makepyfile(test_sample=HEADER + source)
        return pytester.runpytest_subprocess("--strict-markers", "-rA", *options)

    return outcomes


def test_it_is_inert_until_asked(run):
    source = f"""
def test_plain():
    assert os.getppid() == {os.getpid()}
    assert "libcuda" not in open("/proc/self/maps").read()
"""
    run(source).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("marker", "good", "bad", "message"),
    [
        ("no_leaked_context", "gpu_context(0)(int)()", "driver.set_device(0)", "0 entries before"),
        ("no_leaked_context", "driver.primary_context(0)", "threadctx.bind_thread(0)", "1 after"),
        ("only_gpus('cuda1')", "gpu_context(1)(int)()", "gpu_context(0)(int)()", "on cuda0, which"),
        ("no_cuda_init", "threadctx.devices()", "driver.primary_context(0)", "initialised CUDA"),
    ],
)
def test_each_check_fails_a_bad_test_and_passes_a_good_one(run, marker, good, bad, message):
    result = run(f"""
pytestmark = [pytest.mark.simulated_gpus(2), pytest.mark.{marker}]
def test_bad(): {bad}
def test_good(): {good}
""")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([f"*{message}*", "PASSED*test_good", "FAILED*test_bad*"])


def test_only_gpus_names_the_guilty_lines_even_of_an_import(run):
    result = run("""
pytestmark = [pytest.mark.simulated_gpus(3), pytest.mark.only_gpus(1)]
if "THREADCTX_SIMULATED_GPUS" in os.environ:
    driver.primary_context(2)
def test_bad():
    driver.primary_context(1)
    driver.primary_context(0)
""")
    result.assert_outcomes(failed=1)
    expected = ["*on cuda0, cuda2, which*"]
    for gpu, place in [(2, "<module>"), (0, "test_bad")]:
        expected += [f"*made on cuda{gpu}*", f"*test_sample.py*, in {place}", f"*context({gpu})"]
    result.stdout.fnmatch_lines(expected)
    assert "made on cuda1" not in result.stdout.str()


def test_only_gpus_sees_a_simulated_context_that_has_ended(run, monkeypatch):
    monkeypatch.setenv("THREADCTX_CUPTI", "none")
    result = run("""
import ctypes
@pytest.mark.simulated_gpus(2)
@pytest.mark.only_gpus(1)
def test_bad():
    driver.primary_context(0)
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxReset_v2(0)
""")
    result.stdout.fnmatch_lines(["*created a context on cuda0, which*"])


@pytest.mark.simulated_gpus(1)
def test_a_leak_does_not_spread_to_the_next_test(run):
    source = """
@pytest.mark.no_leaked_context
def test_leaks(): driver.set_device(0)
def test_next(): assert driver.current_context() is None
"""
    run(source).assert_outcomes(passed=1, failed=1)


@pytest.mark.parametrize("options", [[], ["-n2"]], ids=str)
def test_every_outcome_comes_back_from_the_child(run, pytester, options):
    source = """
@pytest.fixture(scope="module")
def shared(): yield 1
def test_here_first(shared): pass

@pytest.mark.simulated_gpus(3)
class TestThere:
    @pytest.mark.parametrize("text", ["a b::c", "[x]"])
    def test_passes(self, text, shared, tmp_path): assert len(threadctx.devices()) == 3
    def test_fails(self):
        print("its output")
        assert 1 == 2
    def test_skips(self): pytest.skip("a reason")
    @pytest.mark.xfail
    def test_xfails(self): assert 0
    def test_crashes(self): os._exit(9)
    def test_fails_at_exit(self): __import__("atexit").register(os._exit, 8)
    @pytest.mark.timeout(3)
    def test_hangs(self): __import__("time").sleep(60)

@pytest.mark.simulated_gpus(9)
def test_too_many(): pass
"""
    pytester.makepyfile(test_z="def test_another_module(): pass")
    result = run(source, *options)
    result.assert_outcomes(passed=4, failed=5, skipped=1, xfailed=1)
    for text in ("assert 1 == 2", "its output", "a reason", "status 9", "status 8", "0 to 8 GPUs"):
        assert text in result.stdout.str()
    result.stdout.fnmatch_lines(["*test_sample.py*in test_hangs"])  # its stack


@pytest.mark.simulated_gpus(1)
def test_a_conftest_that_starts_cuda_does_not_spoil_isolated_tests(run, pytester):
    pytester.makeconftest("import threadctx; threadctx.driver.primary_context(0)")
    source = """
@pytest.mark.fresh_process
@pytest.mark.parametrize("number", range(2))
def test_uses_the_gpu(number): assert gpu_context(0)(driver.get_device)() == 0
"""
    run(source).assert_outcomes(passed=2)


def test_an_isolated_test_can_find_referrers_as_hypothesis_does(run, pytester):
    pytester.makeconftest("held = [object()]")
    source = """
import conftest, gc
@pytest.mark.fresh_process
def test_referrers(): assert gc.get_referrers(conftest.held[0]) == [conftest.held]
"""
    run(source).assert_outcomes(passed=1)


@pytest.mark.neighbours
def test_it_works_with_pytest_7_2(pytester):
    pytester.makepyfile(
        test_sample=HEADER
        + """
def test_plain(): assert pytest.__version__ == "7.2.2"
@pytest.mark.simulated_gpus(2)
@pytest.mark.no_leaked_context
@pytest.mark.parametrize("action", [gpu_context(1)(int), lambda: driver.set_device(1)])
def test_marked(action): action()
"""
    )
    old = sys.prefix + "/old-pytest"
    source = f"import sys; sys.path.insert(0, {old!r}); import pytest; pytest.main()"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # the others need a newer pytest
        result = pytester.run(sys.executable, "-c", source, "-p", "threadctx.testing.plugin")
    result.assert_outcomes(passed=2, failed=1)
