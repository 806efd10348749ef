"""Where each test runs, and what it needs.

any_gpu          a new process on one simulated GPU, or with --real-gpu on the real one
real_gpu         a new process on a real GPU; skipped without --real-gpu
any_gpus         a new process on three simulated GPUs, or with --real-gpu on three real ones
real_gpus        a new process on three real GPUs, or on one split in three; skipped likewise
simulated_gpus   from the product's own plugin
once             slow, and alike on every Python, so only the `core` stack runs it
opencl           on PoCL, where Keras's version makes no difference

A library's marker puts a test in that library's stack, as STACKS says. The test is skipped where
the library is missing, which --no-skips makes a failure. A test with no such marker runs in `core`,
and on the other Pythons if run-tests lists its folder for them.
"""

import faulthandler
import gc
import importlib.util
import os
from pathlib import Path

import numpy  # noqa: F401 (once, before the fork for each test)
import pytest

from threadctx.testing import _isolation

pytest_plugins = ["pytester"]

# Each stack's markers, with the module that shows whether their libraries are installed.
STACKS = {
    "theano": {"theano": "theano", "keras": "keras"},
    "pytorch": {"torch": "transformers"},  # with Keras 3
    "frameworks": {"frameworks": "tensorflow"},  # Keras 3, JAX, Warp, Gradio, ONNX Runtime, XGBoost
    "workers": {
        "pycuda": "pycuda",
        "celery": "celery",
        "gunicorn": "gunicorn",
        "uvicorn": "uvicorn",
        "joblib": "joblib",  # with Optuna and scikit-learn
        "distributed": "distributed",
        "pynvml": "pynvml",
        "pyinstaller": "PyInstaller",
        "web": "fastapi",  # with uvicorn, Flask, the other frameworks and a notebook's kernel
        "gevent": "gevent",  # with eventlet and SQLAlchemy
        "neighbours": "ddtrace",  # with Sentry, OpenTelemetry, uWSGI and an old pytest
    },
    "core": {"cuda_core": "cuda.core", "jax": "jax"},
}
LIBRARIES = {marker: module for stack in STACKS.values() for marker, module in stack.items()}
LIBRARIES["loops"] = "trio"  # with uvloop, anyio and greenlet, which every Python's stack has
# PoCL takes a minute to compile each of these. They run on the CPU and on a real GPU too, and other
# tests run scans and recurrent layers on PoCL.
ONLY_WHEN_LONG = tuple(
    f"[{graph}-opencl]" for graph in ("nested scan", "scan gradient", "lstm", "dropout")
)
# Theano and Keras must be imported anew by each test, but what they import need not be.
THEANOS_IMPORTS = ("scipy.stats", "pkg_resources", "mako.template")
STDERR = pytest.StashKey()
NO_GPU = "needs a real GPU (--real-gpu)"


def pytest_addoption(parser):
    parser.addoption("--real-gpu", action="store_true", help="use the machine's GPU")
    parser.addoption("--no-skips", action="store_true", help="only real-GPU tests may skip")
    parser.addoption("--long", action="store_true", help="the long form of the stress tests")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Runs once, before the plugin forks for each test."""
    if installed("theano") and not config.getoption("--real-gpu"):
        for module in THEANOS_IMPORTS:
            importlib.import_module(module)
    gc.freeze()  # or each fork would spend half its time collecting these objects


def pytest_configure(config):
    config.stash[STDERR] = os.dup(2)
    for name in ["any_gpu", "any_gpus", "real_gpu", "real_gpus", "opencl", "once", *LIBRARIES]:
        config.addinivalue_line("markers", f"{name}: see tests/conftest.py")
    for stack in [*STACKS, "any"]:
        config.addinivalue_line("markers", f"{stack}_stack: added by tests/conftest.py")
    # Parallel workers would queue for the lock on a shared compile folder.
    cache = Path(os.environ.get("THREADCTX_TEST_CACHE", config.rootpath / ".envs" / "cache"))
    folder = cache / os.environ.get("PYTEST_XDIST_WORKER", "gw0")
    (cache / "modules").mkdir(parents=True, exist_ok=True)
    os.environ["THREADCTX_TEST_MODULES"] = str(cache / "modules")
    os.environ["THEANO_FLAGS"] = (
        f"floatX=float32,blas.ldflags=,dnn.enabled=False,base_compiledir={folder},"
        f"cxx={Path(__file__).parent / 'support' / 'caching-g++'}"
    )
    if not config.getoption("--real-gpu"):  # compiling takes longer than running what is compiled
        os.environ["THEANO_FLAGS"] += ",gcc.cxxflags=-O0 -g0"
    os.environ["THREADCTX_TEST_CALLS"] = "2000" if config.getoption("--long") else "50"
    os.environ["THEANORC"] = os.devnull
    os.environ["KERAS_BACKEND"] = "theano" if installed("theano") else "tensorflow"


def installed(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    real = config.getoption("--real-gpu")
    missing = [marker for marker, module in LIBRARIES.items() if not installed(module)]
    if not config.getoption("--long"):
        items[:] = [item for item in items if not item.name.endswith(ONLY_WHEN_LONG)]
    for item in items:
        markers = {marker.name for marker in item.iter_markers()}
        stacks = [stack for stack, names in STACKS.items() if markers.intersection(names)]
        item.add_marker(f"{(stacks or ['core' if 'once' in markers else 'any'])[0]}_stack")
        for marker in markers.intersection(missing):
            item.add_marker(pytest.mark.skip(f"{LIBRARIES[marker]} is not installed"))
        if "real_gpus" in markers:
            item.add_marker(pytest.mark.real_gpu)
            markers.add("real_gpu")
        if "any_gpus" in markers:
            item.add_marker(pytest.mark.fresh_process if real else pytest.mark.simulated_gpus(3))
        if "real_gpu" in markers:
            item.add_marker(pytest.mark.fresh_process if real else pytest.mark.skip(NO_GPU))
        if "any_gpu" in markers:
            item.add_marker(pytest.mark.fresh_process if real else pytest.mark.simulated_gpus(1))
        if "real_gpu" in markers or markers.intersection(LIBRARIES):
            # Other projects' deprecations are not our failures; our own warnings still are.
            item.add_marker(pytest.mark.filterwarnings(*THIRD_PARTY_NOISE), append=False)


THIRD_PARTY_NOISE = [
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::ImportWarning",
    "ignore::ResourceWarning",
    "ignore::SyntaxWarning",
    "ignore::UserWarning:theano",
    "ignore::UserWarning:keras",
    "ignore:invalid value encountered in:RuntimeWarning:theano",  # Keras's metrics start at 0 / 0
    "ignore:Method .* is slow compared to the batch update",
    "ignore:Using `httpx` with",
    "ignore:.*Grid size",  # Numba's advice on small kernels
    "ignore:numpy.* size changed:RuntimeWarning",
]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        several = item.get_closest_marker("any_gpus") or item.get_closest_marker("real_gpus")
        if several and item.config.getoption("--real-gpu"):
            from support import split_gpu

            for name, value in split_gpu.environment().items():
                patch.setenv(name, value)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """pytest-timeout needs the GIL, which a test that runs in this process may never give up."""
    if _isolation.is_child(item.config):
        return (yield)
    seconds = float(item.config.getini("timeout")) + 30
    faulthandler.dump_traceback_later(seconds, exit=True, file=item.config.stash[STDERR])
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("real_gpu"):
        report.outcome = "failed"
        report.longrepr = f"--no-skips: {report.longrepr[2]}"
    return report


@pytest.fixture(autouse=True)
def claims_folder(tmp_path_factory, monkeypatch):
    """No test sees the machine's claims, or another test's."""
    folder = tmp_path_factory.mktemp("claims")
    monkeypatch.setenv("THREADCTX_CLAIMS_DIR", str(folder))
    monkeypatch.delenv("THREADCTX_CLAIM", raising=False)
    return folder


@pytest.fixture
def real(request):
    """Whether an any_gpu test is on the real driver."""
    return request.config.getoption("--real-gpu")


@pytest.fixture
def scale(request):
    """How many times its usual load a stress test takes."""
    return 10 if request.config.getoption("--long") else 1
