"""The helper process behind `devices()`."""

import os
import subprocess
import sys

import pytest
from support import ROOT, program, python, write

from threadctx.testing import simulated_env

COUNT = "import threadctx as t; print(len(t.devices()), t.cuda_initialized())"


def test_an_isolated_python_ignores_its_variables_in_the_helper_too():
    path = f"import sys; sys.path[:] = {sys.path!r}; "
    env = simulated_env(2) | {"PYTHONHOME": "/nowhere"}
    assert python("-I", "-c", path + COUNT, env=env).stdout == "2 False\n"


def test_any_locale_and_any_noise(tmp_path):
    script = f'#!/bin/sh\nprintf "\\377" >&2; printf "\\376"\nexec {sys.executable} "$@"\n'
    noisy = write(tmp_path / "python", script)
    noisy.chmod(0o755)
    source = f"""
        import os, sys
        sys.executable = {str(noisy)!r}
        sys.path.append("/caf\\udce9")
        os.environ["PYTHONIOENCODING"] = "utf-16"
        {COUNT}
    """
    env = simulated_env(2) | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert program(source, env=env).stdout == "2 False\n"


def test_a_helper_that_never_answers(tmp_path):
    stuck = write(tmp_path / "python", "#!/bin/sh\nexec sleep 600\n")
    stuck.chmod(0o755)
    source = f"import sys; sys.executable = {str(stuck)!r}; {COUNT}"
    for seconds, message in {"0.2": "within 0.2 s", "soon": "Give seconds"}.items():
        env = simulated_env() | {"THREADCTX_LIST_TIMEOUT": seconds}
        assert message in program(source, env=env, status=1).stderr


def test_a_program_with_no_interpreter_to_start():
    source = f"""
        import sys
        sys.executable = None
        {COUNT}
        print(t.child_env(1, numbers=True)["CUDA_VISIBLE_DEVICES"])
        t.driver.primary_context(0)
        __import__("os").environ["LD_LIBRARY_PATH"] += ":/another"
        t.child_env(1, numbers=True)
    """
    done = program(source, env=simulated_env(2), status=1)
    assert (done.stdout, "only before CUDA starts" in done.stderr) == ("2 False\n1\n", True)


@pytest.mark.pyinstaller
def test_a_frozen_program(tmp_path):
    source = f"""
        {COUNT}
        print(t.claim_gpu("cuda1").device, len(t.devices()))
    """
    options = ["--paths", ROOT, "--collect-submodules", "threadctx"]
    for library in ("pytest", "numpy", "pycuda", "celery", "billiard", "gunicorn", "setuptools"):
        options += ["--exclude-module", library]
    script = write(tmp_path / "app.py", source)
    env = os.environ | {"PYINSTALLER_CONFIG_DIR": str(tmp_path)}
    python("-m", "PyInstaller", *options, script, cwd=tmp_path, env=env)
    app = tmp_path / "dist" / "app" / "app"
    assert subprocess.check_output(app, env=simulated_env(2), timeout=120) == b"2 False\n0 1\n"


@pytest.mark.neighbours
def test_under_uwsgi_even_after_cuda_has_started(tmp_path):
    source = """
        import threadctx
        print("found", len(threadctx.devices()), threadctx.claim_gpu("cuda1").device)
        print("found", threadctx.child_env(0, numbers=True)["CUDA_VISIBLE_DEVICES"])
    """
    command = [f"{sys.prefix}/bin/uwsgi", "--pyrun", write(tmp_path / "app.py", source)]
    done = subprocess.run(command, env=simulated_env(2), capture_output=True, text=True, timeout=90)
    assert "found 2 0\nfound 1\n" in done.stderr


@pytest.mark.gevent
@pytest.mark.parametrize(
    ("patching", "listing"),
    [
        ("import eventlet; eventlet.monkey_patch()", "threadctx.devices()"),
        (
            "import eventlet.tpool; eventlet.monkey_patch()",
            "eventlet.tpool.execute(threadctx.devices)",
        ),
        ("import gevent.monkey; gevent.monkey.patch_all()", "threadctx.devices()"),
        (
            "import gevent.monkey; gevent.monkey.patch_all()",
            "gevent.get_hub().threadpool.apply(threadctx.devices)",
        ),
    ],
)
def test_when_monkey_patched(patching, listing):
    source = f"{patching}; import threadctx; print(len({listing}), threadctx.cuda_initialized())"
    assert program(source, env=simulated_env(2)).stdout == "2 False\n"
