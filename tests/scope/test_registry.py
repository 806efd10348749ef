"""Adapters that users write."""

import contextlib
import sys
import threading
import types

import pytest
from support import cuda, on_thread, write

import threadctx
from threadctx import GpuThreadPoolExecutor, ThreadCtxError, bind_thread, capture, gpu_context
from threadctx.adapters import Adapter, register

pytestmark = pytest.mark.simulated_gpus(3)


class Toy(Adapter):
    """For a library whose device is a thread-local variable."""

    @contextlib.contextmanager
    def scope(self, device):
        state = self.library.state
        assert cuda.current() == cuda.primary(device)
        state.devices = [*getattr(state, "devices", []), device]
        yield
        state.devices.pop()
        assert cuda.current() == cuda.primary(device)

    def as_target(self, thing):
        return int(thing.imag) if isinstance(thing, complex) else None

    def current_device(self):
        return chosen(self.library)


def chosen(library):
    return [None, *getattr(library.state, "devices", [])][-1]


def new_library(name="toy"):
    library = sys.modules[name] = types.ModuleType(name)
    library.state = threading.local()
    return library


@pytest.mark.parametrize("order", ["register first", "import first"])
def test_it_acts_from_the_first_scope_after_both(order):
    steps = [lambda: register(" toy ", Toy), new_library]
    for step in steps if order == "register first" else steps[::-1]:
        for _ in range(4):  # so that the scope has settled on what it does
            with gpu_context(1):
                assert "toy" not in sys.modules or chosen(sys.modules["toy"]) is None
        step()
    register("toy", Toy)
    toy = sys.modules["toy"]
    with gpu_context(1):
        with gpu_context(2), gpu_context("cpu"):
            assert toy.state.devices == [1, 2]
        with GpuThreadPoolExecutor(1) as pool:
            assert pool.submit(chosen, toy).result() == 1
    assert chosen(toy) is None
    assert on_thread(lambda: (bind_thread(2), chosen(toy))[1]) == 2


def test_it_waits_until_the_import_has_finished(tmp_path, monkeypatch):
    source = """
        import threading, threadctx
        for _ in range(4):
            with threadctx.gpu_context(1):
                pass
        state = threading.local()
    """
    monkeypatch.syspath_prepend(write(tmp_path / "slow_toy.py", source).parent)
    register("slow_toy", Toy)
    import slow_toy

    assert gpu_context(1)(chosen)(slow_toy) == 1


def test_there_is_no_limit_to_their_number():
    libraries = []
    for number in range(70):
        register(f"toy{number}", Toy)
    for number in range(70):
        libraries.append(new_library(f"toy{number}"))
        with gpu_context(2):
            assert set(map(chosen, libraries)) == {2}


def test_targets_capturing_and_the_report():
    toy = new_library()
    register("toy", Toy)
    assert gpu_context(2j).device == 2
    with gpu_context(0):
        threadctx.driver.set_device(1)
        assert capture().device == 1  # the library only repeats what the scope told it
        toy.state.devices.append(2)
        assert capture().device == 2
        assert threadctx.report()["libraries"] == {"toy": "cuda2"}
        threadctx.driver.set_device(0)


class Unbuildable(Adapter):
    def __init__(self, library):
        raise KeyError("oops")


class Raises(Adapter):
    def scope(self, device):
        raise KeyError("oops")


class ForgetsToReturn(Adapter):
    def scope(self, device):
        pass


class RaisesOnEntry(Adapter):
    @contextlib.contextmanager
    def scope(self, device):
        cuda.push(cuda.primary(2))
        raise KeyError("oops")
        yield


@pytest.mark.parametrize("broken", [Unbuildable, Raises, ForgetsToReturn, RaisesOnEntry])
def test_a_failed_entry_changes_nothing_and_names_the_adapter(broken):
    toy = new_library()
    register("toy", Toy)
    with gpu_context(0):
        register("toy", broken)
        for enter in (gpu_context(1).__enter__, gpu_context(1)(print)):
            with pytest.raises(ThreadCtxError, match=rf"{broken.__name__} failed.*(oops|None)"):
                enter()
            assert (cuda.stack(), toy.state.devices) == ([cuda.primary(0)], [0])
        assert threadctx.report()["threads"][0]["device"] == 0
    assert cuda.stack() == []


class RaisesOnLeaving(Adapter):
    @contextlib.contextmanager
    def scope(self, device):
        yield
        raise KeyError("oops")


class Swallows(Adapter):
    def scope(self, device):
        return contextlib.suppress(Exception)


@pytest.mark.parametrize("adapter", [RaisesOnLeaving, Swallows])
def test_leaving_never_hides_the_bodys_exception(adapter):
    toy = new_library()
    register("toy", Toy), register("toy", adapter)
    with pytest.raises(ZeroDivisionError), gpu_context(1):
        divmod(1, 0)
    with pytest.raises(ZeroDivisionError):
        gpu_context(1)(divmod)(1, 0)
    if adapter is RaisesOnLeaving:
        with pytest.raises(ThreadCtxError, match="RaisesOnLeaving failed while leaving") as raised:
            gpu_context(1)(int)()
        assert isinstance(raised.value.__cause__, KeyError)
    assert (cuda.stack(), chosen(toy)) == ([], None)


def test_a_bad_registration_is_refused():
    for name in (sys, None, "", "my lib", "a..b", b"toy"):
        with pytest.raises(TypeError, match="module's name"):
            register(name, Toy)
    for adapter in (Toy(sys), dict, "Toy", None):
        with pytest.raises(TypeError, match="subclass"):
            register("sys", adapter)
    assert gpu_context(0)(cuda.stack)() == [cuda.primary(0)]
