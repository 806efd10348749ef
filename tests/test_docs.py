"""Runs the demo, and every Python block in the README and the docs, on two simulated GPUs."""

import re

import pytest
from support import ROOT, python, write

import threadctx
from threadctx.testing import simulated_env

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets():
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        for number, source in enumerate(blocks, 1):
            needs = ("theano", "keras", "pycuda", "celery", "gunicorn")
            marks = [getattr(pytest.mark, name) for name in needs if name in source]
            yield pytest.param(source, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize("source", list(snippets()))
def test_a_snippet_runs(source, tmp_path):
    script = write(tmp_path / "test_snippet.py", source)
    runner = ["-m", "pytest"] if "def test_" in source else []
    done = python(*runner, script, env=simulated_env(2), cwd=tmp_path)
    assert "Traceback" not in done.stderr  # a thread's error does not change the exit status


def test_the_demo():
    output = python(ROOT / "examples" / "where_workers_run.py", env=simulated_env(2)).stdout
    assert "simulated" in output
    assert [output.count(f"through cuda{gpu}") for gpu in (0, 1)] == [2, 2]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in threadctx.__all__ + threadctx.driver.__all__ if name not in text] == []
