"""What a newcomer types first."""

import shutil
from pathlib import Path

import pytest
from support import python, write

import threadctx
from threadctx.testing import simulated_env


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("run python3 a.py -x", "threadctx run a.py -x"),
        ("simulate a.py -x", "threadctx simulate -- python a.py -x"),
        ("claim a.py", "threadctx claim -- python a.py"),
    ],
)
def test_a_slip_is_told_what_to_type(tmp_path, typed, advice):
    write(tmp_path / "a.py", "")
    assert advice in python("-m", "threadctx", *typed.split(), cwd=tmp_path, status=2).stderr


def test_a_clone_that_hides_the_package_says_so(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so*", "__pycache__")
    shutil.copytree(Path(threadctx.__file__).parent, tmp_path / "threadctx", ignore=unbuilt)
    said = python("-c", "import threadctx", cwd=tmp_path, status=1).stderr
    assert "hides the installed package" in said.splitlines()[-1]


def test_the_doctor_leads_with_its_diagnosis():
    command = ["-m", "threadctx", "doctor"]
    short = python(*command, env=simulated_env(0)).stdout
    assert short.startswith("Problem:")
    full = python(*command, "--changes", env=simulated_env(0)).stdout
    assert full.startswith(short)
    assert ["Context.run" in text for text in (short, full)] == [False, True]
