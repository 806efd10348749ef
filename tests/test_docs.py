"""Runs the demo, and every Python block in the README and the docs.

Most run on two simulated GPUs. The quick starts run on any GPU: a real one if they have kernels.
"""

import ast
import importlib
import inspect
import re

import pytest
from support import ROOT, python, write

import threadctx
from threadctx.testing import simulated_env

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
PUBLIC_MODULES = [
    *("threadctx", "threadctx.driver", "threadctx.adapters", "threadctx.testing"),
    *("threadctx.integrations.theano", "threadctx.integrations.keras"),
    *("threadctx.integrations.gunicorn", "threadctx.integrations.torch"),
    *("threadctx.integrations.asgi", "threadctx.integrations.wsgi"),
    "threadctx.integrations.prometheus",
    pytest.param("threadctx.integrations.celery", marks=pytest.mark.celery),
]
REQUEST = """
from fastapi.testclient import TestClient
assert len(TestClient(app).post("/predict", json=[1, 2, 3, 4]).json()) == 2
"""


def snippets():
    for page in PAGES:
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
        for number, source in enumerate(blocks, 1):
            needs = ("theano", "keras", "pycuda", "celery", "gunicorn", "jax")
            needs += ("joblib", "distributed")
            marks = [getattr(pytest.mark, name) for name in needs if name in source]
            marks += [pytest.mark.web] * bool(re.search("fastapi|flask", source))
            marks += [pytest.mark.joblib] * bool(re.search("optuna|sklearn", source))
            is_quick_start = page.stem == "quickstart"
            marks += [pytest.mark.torch] * ("import torch" in source and not is_quick_start)
            if is_quick_start:
                has_kernels = re.search("import (torch|cupy|keras)", source)
                marks.append(pytest.mark.real_gpu if has_kernels else pytest.mark.any_gpu)
            gpus = None if is_quick_start else 2
            yield pytest.param(source, gpus, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize(("source", "gpus"), list(snippets()))
def test_a_snippet_runs(source, gpus, tmp_path):
    if '@app.post("/predict")' in source:
        source += REQUEST
    script = write(tmp_path / "test_snippet.py", source)
    runner = ["-m", "pytest"] if "def test_" in source else []
    done = python(*runner, script, env=gpus and simulated_env(gpus), cwd=tmp_path)
    assert "Traceback" not in done.stderr  # a thread's error does not change the exit status


def test_the_demo():
    output = python(ROOT / "examples" / "where_workers_run.py", env=simulated_env(2)).stdout
    assert "simulated" in output
    places = [re.findall(r"\d", line) for line in re.findall("memory is on:(.*)", output)]
    assert ["".join(digits) for digits in places] == ["0000", "1111", "0011"]


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_the_api_page_lists_exactly_the_public_names(module):
    page = (ROOT / "docs" / "api.md").read_text()
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.MULTILINE))
    names = set(importlib.import_module(module).__all__)
    if module == "threadctx":
        cells = re.findall(r"^\| (`.*?) \|", sections[module] + sections["Errors"], re.MULTILINE)
    else:
        cells = re.findall(rf"^\| `{module}` \| (.*) \|", page, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", " ".join(cells))) == names - {"adapters", "driver"}


def test_the_page_of_changes_is_up_to_date():
    generated = python(ROOT / "build_tools" / "changes_page.py").stdout
    assert (ROOT / "docs" / "changes.md").read_text() == generated, (
        "Run build_tools/changes_page.py"
    )


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_each_public_name_has_an_example(module):
    home = importlib.import_module(module)
    things = {name: getattr(home, name) for name in home.__all__}
    bare = [
        name
        for name, thing in things.items()
        if not inspect.ismodule(thing) and "\n\n    " not in inspect.getdoc(thing)
    ]
    assert bare == []


@pytest.mark.parametrize(
    ("stub", "module"), [("_scope/scope", threadctx), ("_driver/cuda_api", threadctx.driver)]
)
def test_the_stubs_repeat_the_compiled_docstrings(stub, module):
    """An editor cannot read a compiled module, so it shows the stub's docstring."""
    tree = ast.parse((ROOT / "threadctx" / f"{stub}.pyi").read_text())
    public = [node for node in tree.body if getattr(node, "name", None) in module.__all__]
    assert public
    for node in public:
        assert ast.get_docstring(node) == inspect.getdoc(getattr(module, node.name))
