"""Checks the types that an editor shows. mypy reads `public_types.py`, which is never run."""

import subprocess

import pytest
from support import ROOT

MYPY = ROOT / ".envs" / "tools" / "bin" / "mypy"


@pytest.mark.once
@pytest.mark.skipif(not MYPY.exists(), reason="needs the tools environment, which .ci/run makes")
def test_types_come_through_the_decorators_and_pools():
    command = [MYPY, "--follow-imports=silent", "tests/public_types.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
