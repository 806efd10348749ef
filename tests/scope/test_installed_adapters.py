"""Adapters that packages name as entry points."""

import shutil

import pytest
from support import ROOT, program, python, write

from threadctx.testing import simulated_env

EXAMPLE = ROOT / "examples" / "adapter_package"
SUITE = """
    import pytest
    from threadctx.testing import AdapterSuite

    @pytest.mark.simulated_gpus(3)
    class TestFastLib(AdapterSuite):
        module = "fastlib"

        def device_used(self, library):
            return library.current.device
"""


def install(folder, **points):
    for name in ("fastlib.py", "fastlib_threadctx.py"):
        shutil.copy(EXAMPLE / name, folder)
    write(folder / "fastlib-1.dist-info/METADATA", "Name: fastlib\nVersion: 1\n")
    lines = [f"{name} = {value}" for name, value in points.items()]
    write(
        folder / "fastlib-1.dist-info/entry_points.txt", "\n".join(["[threadctx.adapters]", *lines])
    )
    return simulated_env(3) | {"PYTHONPATH": str(folder)}


def test_the_example_is_loaded_with_its_library_and_gets_private_streams(tmp_path):
    assert (
        'fastlib = "fastlib_threadctx:FastLibAdapter"' in (EXAMPLE / "pyproject.toml").read_text()
    )
    source = """
        import sys, threadctx
        assert "importlib.metadata" not in sys.modules
        with threadctx.gpu_context(2):
            assert not [name for name in sys.modules if "fastlib" in name]
            from fastlib import current
            assert current.device == 2

        def task():
            return current.device, current.stream == threadctx.current_stream().handle

        with threadctx.GpuThreadPoolExecutor(1, devices=[1], private_streams=True) as pool:
            print(pool.submit(task).result(), current.device)
    """
    env = install(tmp_path, fastlib="fastlib_threadctx:FastLibAdapter")
    assert program(source, env=env).stdout == "(1, True) 0\n"


@pytest.mark.once
@pytest.mark.parametrize(
    ("adapter", "outcome"), [("FastLibAdapter", "2 passed"), ("Adapter", "2 failed")]
)
def test_the_suite_tells_a_good_adapter_from_none(tmp_path, adapter, outcome):
    env = install(tmp_path, fastlib=f"fastlib_threadctx:{adapter}")
    test = write(tmp_path / "test_fastlib.py", SUITE)
    assert outcome in python("-m", "pytest", test, env=env, cwd=tmp_path, status=None).stdout


BROKEN = """
    from threadctx.adapters import Adapter

    NotAnAdapter = dict

    class Raises(Adapter):
        def scope(self, device):
            raise KeyError("oops")

    class RaisesWhenAsked(Adapter):
        def current_device(self):
            raise KeyError("oops")
"""


@pytest.mark.parametrize(
    "value", ["missing:Thing", "broken:NotAnAdapter", "broken:Raises", "broken:RaisesWhenAsked"]
)
def test_a_broken_one_costs_only_its_own_library(tmp_path, value):
    env = install(tmp_path, colorsys=value, fastlib="fastlib_threadctx:FastLibAdapter")
    write(tmp_path / "broken.py", BROKEN)
    source = """
        import colorsys, fastlib, threadctx
        for _ in range(2):
            with threadctx.gpu_context(1):
                assert fastlib.current.device == threadctx.capture().device == 1
        print(threadctx.report()["findings"])
    """
    done = program(source, env=env)
    said = f"The adapter {value} failed, so scopes no longer place colorsys"
    assert (done.stderr.count(said), said in done.stdout) == (1, True), done
