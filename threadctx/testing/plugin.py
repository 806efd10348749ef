"""The pytest plugin. It does nothing to a test that has none of its markers."""

from __future__ import annotations

import os

import pytest

from threadctx.testing import AdapterSuite, _checks, _isolation
from threadctx.testing._simulator import simulated_env

_MARKERS = {
    "simulated_gpus(n)": "run the test in a new process that has n simulated GPUs",
    "fresh_process": "run the test in a new process, in which CUDA has not been initialised",
    "no_leaked_context": "fail if the test leaves its thread's CUDA context stack changed",
    "only_gpus(*targets)": "fail if the test creates a context on any other GPU",
    "no_cuda_init": "fail if the test initialises CUDA",
}
# A process starts CUDA and each context only once, so an earlier test could hide a violation.
_NEED_OWN_PROCESS = ("simulated_gpus", "fresh_process", "only_gpus", "no_cuda_init")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    _isolation.serve_if_asked(config)


def pytest_configure(config: pytest.Config) -> None:
    for marker, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{marker}: {meaning}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
    if _isolation.is_child(item.config) or not _needs_own_process(item):
        return None
    if item.get_closest_marker("skip"):
        return None
    _isolation.run_in_child(item, nextitem, lambda: _environment(item))
    return True


def _needs_own_process(item: pytest.Item) -> bool:
    is_suite = issubclass(getattr(item, "cls", None) or object, AdapterSuite)
    return is_suite or any(map(item.get_closest_marker, _NEED_OWN_PROCESS))


def _environment(item: pytest.Item) -> dict[str, str]:
    env = dict(os.environ)
    simulated = item.get_closest_marker("simulated_gpus")
    if simulated is None:
        return env
    for name in ("CUDA_VISIBLE_DEVICES", "THREADCTX_CUPTI"):  # these are for the machine's own GPUs
        env.pop(name, None)
    return simulated_env(next(iter((*simulated.args, *simulated.kwargs.values())), 1), env)


# No hook here is a wrapper: pytest 7 and pytest 8 have no kind in common that may fail a test.
@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    markers = [marker for name in _checks.BY_MARKER if (marker := item.get_closest_marker(name))]
    run_test = item.runtest

    def run_checked() -> None:
        vars(item)["runtest"] = run_test
        checks = [_checks.BY_MARKER[marker.name](marker) for marker in markers]
        for check in checks:
            next(check)
        try:
            run_test()
        finally:  # the checks also tidy up, but the test's own failure comes first
            problems = [problem for check in checks for problem in check]
        if problems:
            pytest.fail("\n".join(problems), pytrace=False)

    if markers:
        vars(item)["runtest"] = run_checked
