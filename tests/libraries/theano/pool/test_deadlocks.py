"""Which call raises when waits form a cycle."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from support import import_theano, wait_until

from threadctx import ThreadCtxError
from threadctx.integrations.theano import FunctionPool

pytestmark = [pytest.mark.theano, pytest.mark.fresh_process]


def test_a_queued_call_that_holds_nothing_is_not_the_one_to_raise():
    theano = import_theano()
    first, second = theano.shared(0.0), theano.shared(0.0)
    mode, both_are_updating = theano.Mode("py", None), threading.Barrier(2)
    readers = [FunctionPool(theano.function([], w, mode=mode), 1) for w in (first, second)]
    trainer = FunctionPool(theano.function([], updates={second: second + 1}, mode=mode), 1)

    def update_and_call(updated, called):
        with updated.updating():
            both_are_updating.wait()
            return called()

    (slot,) = trainer._scheduler.slots
    trainer._scheduler.hold(slot)
    bystander = trainer.submit()
    with ThreadPoolExecutor(2) as threads:
        behind_it = threads.submit(update_and_call, readers[0], trainer)
        crossing = threads.submit(update_and_call, readers[1], readers[0])
        wait_until(lambda: trainer.stats()["waiting"] == 2)
        assert wait([crossing], 0.2).not_done  # it waits for the other update
        trainer._scheduler.let_go(slot)
    assert (bystander.exception(), second.get_value()) == (None, 1)
    assert (type(behind_it.exception()), crossing.result()) == (ThreadCtxError, 0)
