"""The handles of threadctx.driver: in a `with` block, and as targets."""

import pickle

import pytest
from support import cuda

from threadctx import DriverError, ScopeError, driver, gpu_context

pytestmark = pytest.mark.any_gpu


def test_a_push_in_a_with_statement_is_popped():
    handle = driver.primary_context(0)
    with (push := driver.push_context(handle)) as entered:
        with pytest.raises(ZeroDivisionError), driver.push_context(private := cuda.private()):
            assert cuda.stack() in ([handle, private], [private, handle])
            raise ZeroDivisionError
        assert cuda.stack() == [handle] == [entered]
    assert cuda.stack() == []
    with pytest.raises(ScopeError, match="each block"), push:
        pass
    driver.push_context(handle)
    assert cuda.stack() == [handle]
    assert driver.pop_context() == handle


def test_a_handle_is_an_int_and_a_target():
    primary = driver.primary_context(0)
    driver.push_context(cuda.private())
    current, popped = driver.current_context(), driver.pop_context()
    for handle in (primary, current, popped):
        assert type(pickle.loads(pickle.dumps(handle))) is int
        with gpu_context(handle) as binding:
            assert (cuda.current(), binding.device) == (handle, 0)
    cuda.destroy(popped)
    with pytest.raises(DriverError), binding:
        pass
