"""Declaring, checking and applying a patch."""

import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import python, write

import threadctx
from threadctx._patching import import_hook, listing
from threadctx._patching.patches import patch, supports, wrap

pytestmark = pytest.mark.fresh_process


def applied():
    return [row["change"] for row in threadctx.report()["changes"] if row["applied"]]


def doubling(original, *args, **kwargs):
    return 2 * original(*args, **kwargs)


def test_a_patch_is_applied_once_and_listed():
    original = threading.Thread.start
    assert applied() == []
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: threadctx.inherit_in_threads(), range(8)))
    assert threading.Thread.start.__wrapped__ is original
    assert {"Thread.start", "ThreadPoolExecutor.submit, map"} <= set(applied())
    assert "threading: Thread.start" in python("-m", "threadctx", "doctor", "--changes").stdout


def test_each_is_declared_once_with_its_effect():
    rows = listing.declarations()
    assert len({row[:2] for row in rows}) == len(rows) > 40
    assert [row for row in rows if not row[2].endswith(".")] == []


@pytest.mark.parametrize("essential", [False, True])
@pytest.mark.parametrize(("version", "cause"), [("1.9", "no attribute 'gone'"), ("2.0", "Install")])
def test_one_that_does_not_fit_changes_nothing(version, cause, essential):
    library = sys.modules["fastlib"] = types.SimpleNamespace(__version__=version, kept=abs)
    supports("fastlib", (1,), (2,), "Install fastlib 1.")

    @patch("fastlib", "kept, gone", essential=essential)
    def apply():
        wrap(library, "kept", doubling)
        wrap(library, "gone", doubling)

    if essential:
        for _ in range(2):
            with pytest.raises(threadctx.ThreadCtxError, match=cause):
                apply()
    else:
        with pytest.warns(RuntimeWarning, match=cause) as warnings:
            assert (apply(), apply(), len(warnings)) == (False, False, 1)
    assert library.kept is abs


def test_a_wrapper_calls_what_the_base_class_has_now():
    base = type("Base", (), {"answer": lambda self: 1})
    derived = type("Derived", (base,), {})
    assert patch("fastlib", "answer")(lambda: wrap(derived, "answer", doubling))()
    base.answer = lambda self, newer=0: 20 + newer
    assert derived().answer(newer=1) == 42


def test_actions_run_around_an_import_in_the_order_that_they_were_given(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(write(tmp_path / "fastlib.py", "log = ['body']").parent)
    for name in "ab":
        import_hook.when_imported("fastlib", lambda module, name=name: module.log.append(name))
    assert __import__("fastlib").log == ["body", "a", "b"]


@pytest.mark.simulated_gpus(1)
def test_every_feature_shares_one_import_hook():
    before = len(sys.meta_path)
    with threadctx.gpu_context(0), threadctx.inherit(), threadctx.watch():
        assert len(sys.meta_path) == before + 1
