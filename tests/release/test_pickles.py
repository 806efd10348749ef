"""Pickles that a release wrote: Celery messages and files may still hold them."""

import base64
import json
import pickle
import pkgutil
from pathlib import Path

import pytest
from support import on_thread, program

import threadctx
from threadctx import driver

STORED = {"references": {}, "values": {}}  # each name's pickles, from every release
for path in sorted(Path(__file__).parent.glob("pickles-*.json")):
    for kind, pickles in json.loads(path.read_text()).items():
        for name, forms in pickles.items():
            STORED[kind].setdefault(name, []).extend(forms)
NEEDS_CELERY = "threadctx.integrations.celery"


def loaded(name, kind="values"):
    return [pickle.loads(base64.b64decode(data)) for data in STORED[kind][name]]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.celery] * name.startswith(NEEDS_CELERY))
        for name in STORED["references"]
    ],
)
def test_functions_and_classes(name):
    assert set(loaded(name, "references")) == {pkgutil.resolve_name(name)}


def test_each_loads_in_a_process_that_has_not_imported_threadctx():
    named = {**STORED["references"], **STORED["values"]}
    pickles = {data for name in named if NEEDS_CELERY not in name for data in named[name][::2]}
    source = f"""
        import base64, os, pickle
        for data in {pickles}:
            if not os.fork():
                pickle.loads(base64.b64decode(data))
                os._exit(0)
            assert os.wait()[1] == 0
    """
    assert program(source).stderr == ""


@pytest.mark.simulated_gpus(2)
def test_bindings_and_initializers():
    for binding in loaded("binding") + loaded("captured binding"):
        assert binding(driver.get_device)() == 1
    assert {binding.device for binding in loaded("cpu binding")} == {None}
    assert set(map(repr, loaded("bus binding"))) == {"<Binding 0000:1A:00.0>"}
    for initializer in loaded("initializer"):
        assert on_thread(lambda start=initializer: (start(), driver.get_device())[1]) == 1
    for initializer in loaded("dealing initializer"):
        assert on_thread(lambda start=initializer: (start(), driver.get_device())[1]) in (0, 1)


def test_a_device():
    assert set(loaded("device")) == {
        threadctx.Device(1, "H100", "GPU-fe6a", "0000:1A:00.0", 1 << 36)
    }


def test_what_a_watch_found():
    for earlier, traced in loaded("strays"):
        assert (earlier.device, earlier.already_there, earlier.stack) == (1, True, [])
        assert (traced.device, traced.already_there, traced.thread) == (0, False, "MainThread")
        assert "made on cuda0" in str(traced)


def test_an_inheritance():
    with threadctx.inherit_in_threads() as inheritance:
        assert set(map(type, loaded("inheritance"))) == {type(inheritance)}


@pytest.mark.simulated_gpus(2)
def test_a_borrowing_and_a_loader():
    assert {borrowing(driver.get_device)() for borrowing in loaded("borrowing")} == {1}
    for preload in loaded("loader's cache"):
        preload([1])
        assert threadctx.gpu_context(1)(preload.__self__.get)() == {}


def test_a_reason_in_a_pools_stats():
    assert set(loaded("reason")) == {"Print is not known to be safe to record"}


@pytest.mark.parametrize("name", [name for name in STORED["values"] if name[0].isupper()])
def test_errors(name):
    details = {"code": 2, "name": "CUDA_ERROR_OUT_OF_MEMORY", "call": "cuMemAlloc"}
    for error in loaded(name):
        assert (type(error), str(error)) == (getattr(threadctx, name), "text")
        assert vars(error) == (details if name == "DriverError" else {})
