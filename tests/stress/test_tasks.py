"""Random trees of tasks, callbacks and threads: the GPU must equal a ContextVar set beside it."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import importlib.util
import random
import sys
import threading
import types
from collections import Counter

import pytest
from support import cuda
from support.followed import run_on
from support.split_gpu import cupy_device, import_torch

from threadctx import gpu_context, inherit
from threadctx.adapters import Adapter, register

expected = contextvars.ContextVar("expected", default=None)


class Library(threading.local):
    """It has a device for each thread, and a block that chooses one."""

    device = None

    @contextlib.contextmanager
    def using(self, device):
        before, self.device = self.device, device
        try:
            yield
        finally:
            self.device = before


class LibraryAdapter(Adapter):
    def scope(self, device):
        return self.library.state.using(device)

    def current_device(self):
        return self.library.state.device


class Tree:
    """Each branch has a generator of its own, so that the order of running changes no choice."""

    def __init__(self, libraries):
        self.contexts = {None: None, **{gpu: cuda.primary(gpu) for gpu in range(3)}}
        self.libraries, self.wrong, self.checked = libraries, [], Counter()
        if importlib.util.find_spec("greenlet"):  # a GPU host need not have it
            importlib.import_module("greenlet")
            self.steps += ("in_greenlet",)
        self.library = Library()
        sys.modules["chooser"] = types.SimpleNamespace(state=self.library)
        register("chooser", LibraryAdapter)
        gpu_context(0)(int)()  # a finaliser must not start an import inside pytest's own

    def check(self, where):
        self.checked[where] += 1
        wanted = expected.get()
        if cuda.current() != self.contexts[wanted]:
            self.wrong.append((where, wanted, cuda.current()))
        if wanted is not None:
            self.wrong += [(where, wanted, ask) for ask in self.libraries if ask() != wanted]

    @contextlib.contextmanager
    def noting(self, gpu):
        token = expected.set(gpu)
        try:
            yield
        finally:
            expected.reset(token)

    async def branch(self, seed, depth):
        chance = random.Random(seed)
        try:
            for _ in range(chance.randint(1, 3)):
                self.check("step")
                step = chance.choice(self.steps if depth else ["pause"])
                await getattr(self, step)(chance.random(), depth - 1)
        finally:
            self.check("end")

    async def plain_with(self, seed, depth):
        with gpu_context(gpu := int(seed * 3)), self.noting(gpu):
            await self.branch(seed, depth)

    async def async_with(self, seed, depth):
        async with gpu_context(gpu := int(seed * 3)):
            with self.noting(gpu):
                await self.branch(seed, depth)

    async def decorated(self, seed, depth):
        with self.noting(gpu := int(seed * 3)):
            await gpu_context(gpu)(self.branch)(seed, depth)

    async def managed(self, seed, depth):
        @contextlib.asynccontextmanager
        async def manager(gpu):
            with gpu_context(gpu), self.noting(gpu):
                await self.pause(seed, depth)
                yield

        async with manager(int(seed * 3)):
            await self.branch(seed, depth)

    async def choosing(self, seed, depth):
        with gpu_context(gpu := int(seed * 3)), self.noting(gpu):
            with self.library.using(own := int(seed * 30) % 3):
                await self.pause(seed, depth)
                await self.plain_with(seed * 7 % 1, depth)
                await self.pause(seed, depth)
                self.wrong += [("choice", own)] * (self.library.device != own)
            await self.pause(seed, depth)
            self.wrong += [("after a choice", gpu)] * (self.library.device != gpu)

    async def in_greenlet(self, seed, depth):
        """The child has a scope open while its parent goes on."""
        import greenlet

        def child():
            with gpu_context(gpu := int(seed * 3)), self.noting(gpu):
                greenlet.getcurrent().parent.switch()
                self.check("step")

        (started := greenlet.greenlet(child)).switch()
        try:
            await self.branch(seed, depth)
        finally:
            started.switch()

    async def collecting(self, seed, depth):
        class Garbage:
            def __del__(self):
                gpu_context(int(seed * 3))(int)()

        garbage = Garbage()
        garbage.cycle = garbage
        del garbage
        await self.pause(seed, depth)
        gc.collect(0)
        await self.branch(seed, depth)

    def on_thread(self, seed, depth, go_back):
        self.check("thread")
        with gpu_context(gpu := int(seed * 3)), self.noting(gpu):
            self.check("thread's scope")
            go_back(self.branch, seed, depth)
        self.check("thread")

    steps = ("pause", "plain_with", "async_with", "decorated", "managed", "group", "cancelled")
    steps += ("choosing", "collecting")


class AsyncioTree(Tree):
    steps = (*Tree.steps, "outliving", "callback", "thread")

    async def pause(self, seed, depth):
        await asyncio.sleep(0)

    def start(self, seed, depth):
        loop, coroutine = asyncio.get_running_loop(), self.branch(seed, depth)
        if seed < 0.3 and sys.version_info >= (3, 12):
            return asyncio.Task(coroutine, loop=loop, eager_start=True)
        return asyncio.Task(coroutine) if seed < 0.6 else loop.create_task(coroutine)

    async def group(self, seed, depth):
        await asyncio.gather(*(self.start((seed + n / 3) % 1, depth) for n in range(3)))

    async def cancelled(self, seed, depth):
        task = self.start(seed, depth)
        for _ in range(1 + int(seed * 50) % 5):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    async def outliving(self, seed, depth):
        with gpu_context(gpu := int(seed * 3)), self.noting(gpu):
            task = self.start(seed, depth)
        await task

    async def callback(self, seed, depth):
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def call(*_):
            self.check("callback")
            self.start(seed, depth).add_done_callback(lambda _: (self.check("done"), done.set()))

        with gpu_context(gpu := int(seed * 3)), self.noting(gpu):
            way = int(seed * 100) % 4
            if way == 3:
                (future := loop.create_future()).add_done_callback(call)
            elif way == 2:
                loop.call_later(0.001, call)
            else:
                (loop.call_soon, loop.call_soon_threadsafe)[way](call)
        if way == 3:
            future.set_result(None)
        await done.wait()

    async def thread(self, seed, depth):
        loop, sent = asyncio.get_running_loop(), []

        def go_back(function, *args):
            sent.append(asyncio.run_coroutine_threadsafe(function(*args), loop))

        await asyncio.to_thread(self.on_thread, seed, depth, go_back)
        await asyncio.wrap_future(sent[0])

    def run(self, loop, seeds):
        async def main():
            await asyncio.gather(*(self.branch(seed, 5) for seed in seeds))
            while len(asyncio.all_tasks()) > 1:
                await asyncio.sleep(0.01)

        run_on(loop, main())


class AnyioTree(Tree):
    steps = (*Tree.steps, "thread")

    async def pause(self, seed, depth):
        await self.anyio.sleep(0)

    async def group(self, seed, depth):
        async with self.anyio.create_task_group() as group:
            for n in range(3):
                with gpu_context(n), self.noting(n):
                    group.start_soon(self.branch, (seed + n / 3) % 1, depth)

    async def cancelled(self, seed, depth):
        async with self.anyio.create_task_group() as group:
            group.start_soon(self.branch, seed, depth)
            await self.anyio.sleep(seed / 1000)
            group.cancel_scope.cancel()

    async def thread(self, seed, depth):
        go_back, limiter = self.anyio.from_thread.run, self.anyio.CapacityLimiter(1)
        work = functools.partial(self.on_thread, seed, depth, go_back)
        with self.anyio.CancelScope(shield=True):  # anyio itself may hang if this is cancelled
            await self.anyio.to_thread.run_sync(work, limiter=limiter)

    def run(self, loop, seeds):
        import anyio

        async def main():
            async with anyio.create_task_group() as group:
                for seed in seeds:
                    group.start_soon(self.branch, seed, 4)

        self.anyio = anyio
        options = {"use_uvloop": True} if loop == "uvloop" else {}
        anyio.run(main, backend="trio" if loop == "trio" else "asyncio", backend_options=options)


def check_trees(kind, loop, inherits, trees, libraries=()):
    tree = kind(libraries)
    with inherit() if inherits else contextlib.nullcontext():
        for first in range(0, trees, 10):
            tree.run(loop, range(first, first + 10))
            assert cuda.stack() == []
        with gpu_context(2), tree.noting(2):
            tree.run(loop, range(10))
    assert tree.wrong == []
    assert min(tree.checked.values()) > trees
    assert {"thread", "thread's scope"} < set(tree.checked)


kinds = pytest.mark.parametrize(
    ("kind", "loop"),
    [
        *((AsyncioTree, loop) for loop in ("asyncio", "uvloop")),
        *((AnyioTree, loop) for loop in ("asyncio", "uvloop", "trio")),
    ],
)


@kinds
@pytest.mark.loops
@pytest.mark.any_gpus
@pytest.mark.parametrize("inherits", [False, True])
def test_the_gpu_is_what_a_context_variable_would_be(kind, loop, inherits, scale):
    check_trees(kind, loop, inherits, 40 * scale)


@kinds
@pytest.mark.loops
@pytest.mark.real_gpus
def test_so_are_pytorchs_and_cupys(kind, loop):
    import cupy

    torch = import_torch()

    def on_torch():
        return torch.empty(1, device="cuda").device.index

    check_trees(kind, loop, False, 20, [on_torch, lambda: cupy_device(cupy)])
