"""Random mixes of everything that can be done to pools, from many threads, under a watchdog.

It uses only the public interface, so it can be run against an earlier release.
"""

import contextlib
import faulthandler
import os
import random
import signal
import sys
import threading
import time
from contextvars import ContextVar

import pytest
from support import import_theano

from threadctx import ThreadCtxError
from threadctx.integrations.theano import FunctionPool

pytestmark = [pytest.mark.theano, pytest.mark.fresh_process]
SIZE = 2
HOOKS = ContextVar("hooks", default=())  # a call that waits runs on another thread, in its context


class Injected(Exception):
    pass


class World:
    """Pairs of weights, in each of which both are always equal; and pools that overlap on them."""

    def __init__(self, theano):
        tt = theano.tensor

        @theano.compile.ops.as_op([tt.dscalar], [tt.dscalar])
        def pause(value):
            HOOKS.get().pop()() if HOOKS.get() else time.sleep(0)
            return value.copy()

        def function(*args, **kwargs):
            return theano.function(*args, mode=theano.Mode("py", None), **kwargs)

        self.pairs = [[theano.shared(0.0), theano.shared(0.0)] for _ in range(2)]
        gaps = [pause(first) - pause(second) for first, second in self.pairs]
        self.reads = [function([], gap) for gap in (*gaps, abs(gaps[0]) + abs(gaps[1]))]
        self.readers = [FunctionPool(read, SIZE) for read in self.reads]
        steps = [function([], updates=[(w, w + 1) for w in pair]) for pair in self.pairs]
        self.trainers = [FunctionPool(step, 1) for step in steps]
        total, x = theano.shared(0.0), tt.dscalar()
        add = function([x], total + gaps[0], updates={total: total + x})
        self.stateful = FunctionPool([add, self.reads[1]], SIZE)

    def call(self, chance):
        assert chance.choice(self.readers)() == 0

    def train(self, chance):
        chance.choice(self.trainers)()

    def new_pool(self, chance):
        assert FunctionPool(chance.choice(self.reads), 1)() == 0

    def session(self, chance):
        with self.stateful.session() as (add, _):
            for count in range(3):
                assert add(1) == count
                assert self.stateful[1]() == 0

    def update(self, chance, first=int):
        number, value = chance.randrange(2), chance.random()
        with chance.choice(
            [self.readers[number], self.readers[2], self.trainers[number]]
        ).updating():
            first()  # an error after a change would leave the pool refusing calls
            for weight in self.pairs[number]:
                weight.set_value(value)
                time.sleep(0)

    def failing_call(self, chance):
        HOOKS.set([self.fail])
        with pytest.raises(Injected):
            self.call(chance)

    def failing_update(self, chance):
        with pytest.raises(Injected):
            self.update(chance, self.fail)

    def fail(self):
        raise Injected

    # These hold one thing while they ask for another, so they may be refused.

    def nested_in_an_update(self, chance):
        inner = chance.choice([self.call, self.train, self.update, self.session])
        with contextlib.suppress(ThreadCtxError):
            self.update(chance, lambda: inner(chance))

    def nested_in_a_call(self, chance):
        HOOKS.set([lambda: self.call(chance)])
        with contextlib.suppress(ThreadCtxError):
            self.call(chance)
        HOOKS.set(())

    def fork(self, chance):
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            try:
                with contextlib.suppress(ThreadCtxError):  # it came in the middle of an update
                    self.call(chance)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

    def check_that_no_copy_is_lost(self):
        for pool in self.readers:
            together = threading.Barrier(SIZE, timeout=20)

            def meet(pool=pool, together=together):
                HOOKS.set([together.wait])
                assert pool() == 0

            watch([meet] * SIZE)
        watch([lambda: self.update(random.Random(0)), lambda: self.session(None)])


def watch(jobs, seconds=60):
    """Runs each on a thread. A hang fails the test, with every thread's stack."""
    errors = []

    def run(job):
        try:
            job()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(job,), daemon=True) for job in jobs]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
        if thread.is_alive():
            faulthandler.dump_traceback(sys.__stderr__)
            pytest.fail("A thread hangs.")
    if errors:
        raise errors[0]


def test_random_mixes(scale):
    world = World(import_theano())
    names = ["call", "train", "session", "update", "failing_call", "failing_update"]
    names += ["nested_in_an_update", "nested_in_a_call"]
    sys.setswitchinterval(1e-5)
    for seed in range(12 * scale):
        # Each round has a few kinds of action, so that rare meetings become likely.
        kinds = random.Random(seed).sample(names, 4)

        def work(chance, kinds=kinds):
            for _ in range(60):
                name = chance.choice(kinds if chance.random() > 0.02 else ["fork", "new_pool"])
                getattr(world, name)(chance)

        watch([lambda n=n, seed=seed: work(random.Random(f"{seed} {n}")) for n in range(6)])
        world.check_that_no_copy_is_lost()


@pytest.mark.timeout(900, method="thread")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # one in a finalizer
def test_a_signal_handler_may_raise_anywhere(scale):
    world, chance, stop = World(import_theano()), random.Random(0), threading.Event()

    def empty_update(_):
        with world.readers[2].updating():
            pass

    def rival():
        while not stop.is_set():
            world.update(random), world.call(random)

    signal.signal(signal.SIGALRM, lambda *_: world.fail())
    sys.setswitchinterval(1e-4)
    for actions in ([world.call], [world.session], [empty_update]):
        for rivals in (0, 1):  # with one, signals also arrive during waits
            stop.clear()
            threads = [threading.Thread(target=rival, daemon=True) for _ in range(rivals)]
            [thread.start() for thread in threads]
            for _ in range(500 * scale):
                # The second is Theano's own, when its handler for a failed op is interrupted.
                with contextlib.suppress(Injected, UnboundLocalError):
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 6e-4))
                    while signal.getitimer(signal.ITIMER_REAL)[0]:
                        chance.choice(actions)(chance)
                    time.sleep(0.001)
            stop.set()
            watch([thread.join for thread in threads])
            world.check_that_no_copy_is_lost()
