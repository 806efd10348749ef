"""Runs one test in a process of its own, and reports it as though it had run here.

The process is forked from a pytest that has read conftest.py and nothing more, so `only_gpus` also
watches the import of the test's module. If pytest-timeout ends the process, its stacks are printed.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

from threadctx.testing import _checks, _fork_server

_CHILD = "threadctx-child"
# Options that would make the child redo, or overwrite, the parent's work.
_PARENTS_BUSINESS = {
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "looponfail": False,
    "xmlpath": None,
    "htmlpath": None,
    "report_log": None,
    "lf": False,
    "failedfirst": False,
    "stepwise": False,
    "cacheclear": False,
    "usepdb": False,
    "trace": False,
    "no_summary": True,
    "cov_append": True,
    "cov_fail_under": 0,
}


def is_child(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(_CHILD)


def serve_if_asked(config: pytest.Config) -> None:
    """In a fork server, this returns only in its forks, each set up to run one test."""
    request = _fork_server.serve()
    if request is None:
        return
    path, name, folder, is_watched = request
    if is_watched:  # from now, so that imports and fixtures are traced too
        _checks.watch_every_gpu()
    config.args = [path]
    config.option.basetemp = os.path.join(folder, "tmp")
    for option, value in _PARENTS_BUSINESS.items():
        if hasattr(config.option, option):
            setattr(config.option, option, value)
    config.pluginmanager.register(_Child(config, name, Path(folder, "reports")), _CHILD)


def _name_in_file(item: pytest.Item) -> list[str]:
    chain = item.listchain()
    start = max(i for i, node in enumerate(chain) if isinstance(node, pytest.File))
    return [node.name for node in chain[start + 1 :]]


class _Child:
    def __init__(self, config: pytest.Config, name: list[str], reports: Path) -> None:
        self._config, self._name, self._reports = config, name, reports

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if _name_in_file(item) == self._name]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        with self._reports.open("a") as file:
            print(json.dumps(data, default=repr), file=file)


def run_in_child(
    item: pytest.Item, nextitem: pytest.Item | None, environment: Callable[[], dict[str, str]]
) -> None:
    hook = item.ihook
    hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    try:
        reports = _reports_from_child(item, environment())
    except (ValueError, pytest.fail.Exception) as error:  # a bad marker, or a time limit
        reports = [_failure(item, str(error))]
    # Fixtures that earlier tests set up in this process still end where pytest would end them.
    ending = pytest.CallInfo.from_call(
        lambda: item.session._setupstate.teardown_exact(nextitem), "teardown"
    )
    if ending.excinfo:
        reports.append(pytest.TestReport.from_item_and_call(item, ending))
    for report in reports:
        report.nodeid = item.nodeid
        hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _reports_from_child(item: pytest.Item, env: dict[str, str]) -> list[pytest.TestReport]:
    config = item.config
    with tempfile.TemporaryDirectory(prefix="threadctx-") as folder:
        is_watched = item.get_closest_marker("only_gpus") is not None
        request = [str(item.path), _name_in_file(item), folder, is_watched]
        status, printed = _fork_server.run(config, env, request)
        written = Path(folder, "reports")
        lines = written.read_text().splitlines() if written.exists() else []
    reports = [
        config.hook.pytest_report_from_serializable(config=config, data=json.loads(line))
        for line in lines
    ]
    for report in reports:
        if report.skipped and isinstance(report.longrepr, list):
            report.longrepr = tuple(report.longrepr)
    finished = bool(reports) and reports[-1].when == "teardown"
    if not finished or (status and not any(report.failed for report in reports)):
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        reports = [report for report in reports if report.when == "setup" and report.passed]
        reports.append(_failure(item, f"The test's process {how}. It printed:\n{printed}"))
    return reports


def _failure(item: pytest.Item, message: str) -> pytest.TestReport:
    return pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")
