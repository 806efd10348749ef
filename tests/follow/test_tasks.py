"""A scope belongs to its task."""

import asyncio
import contextlib
import contextvars
import copy
import gc
import pickle
import sys
import threading
import types

import pytest
from support import cuda, in_fork, program, python, write
from support.followed import loops, run_on, watch

import threadctx
from threadctx import ScopeError, driver, gpu_context, inherit
from threadctx.driver import get_device
from threadctx.testing import simulated_env

three_gpus = pytest.mark.simulated_gpus(3)


async def family():
    """Where its children, their children and their threads run."""

    async def child():
        return await asyncio.create_task(watch()) | {await asyncio.to_thread(get_device)}

    children = await asyncio.gather(child(), asyncio.wait_for(child(), 60), watch())
    if sys.version_info >= (3, 11):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(child(), name="named")
        assert task.get_name() == "named"
        children.append(task.result())
    return set().union(*children)


async def request(target):
    async with gpu_context(target):
        outlives_the_scope = asyncio.ensure_future(watch(9))
        inside = await family()
        with gpu_context(0):
            nested = await watch()
    return inside | await outlives_the_scope, nested, await watch()


async def check_requests():
    *answers, bystander = await asyncio.gather(*map(request, (1, 2, "cpu")), watch(50))
    assert answers == [({gpu}, {0}, {None}) for gpu in (1, 2, None)]
    assert (bystander, cuda.stack()) == ({None}, [])


@loops
@three_gpus
def test_tasks_keep_their_creators_gpu_beside_any_factory(loop):
    made = []

    def factory(loop, coroutine, **options):
        options.pop("eager_start", None)
        made.append(asyncio.Task(coroutine, loop=loop, **options))
        return made[-1]

    async def main(factory):
        running = asyncio.get_running_loop()
        running.set_task_factory(factory)
        await check_requests()
        assert running.get_task_factory() is factory
        running.set_task_factory(None)

    eager = getattr(asyncio, "eager_task_factory", None)
    for each in (None, factory, eager):
        run_on(loop, main(each))
        with inherit():
            run_on(loop, main(each))
    assert len(made) > 40


@pytest.mark.loops
@three_gpus
def test_anyios_task_groups_and_cancel_scopes():
    import anyio

    async def member(seen):
        try:
            await anyio.sleep_forever()
        finally:
            seen.append(get_device())

    async def main(factory):
        asyncio.get_running_loop().set_task_factory(factory)
        seen = []
        async with anyio.create_task_group() as group:
            for gpu in (1, 2):
                async with gpu_context(gpu):
                    group.start_soon(member, seen)
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        return sorted(seen)

    for factory in (None, getattr(asyncio, "eager_task_factory", None)):
        assert asyncio.run(main(factory)) == [1, 2]


@loops
@three_gpus
def test_a_followed_task_is_like_any_other(loop):
    seen = []

    async def sleeper():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0)
            seen.append(get_device())

    async def returns(value):
        return value

    async def main():
        async with gpu_context(1):
            started = asyncio.create_task(coroutine := sleeper())
            assert started.get_coro() is coroutine
            await asyncio.sleep(0)
            unstarted = asyncio.create_task(sleeper())
            assert await asyncio.gather(returns((1, 2)), returns(None)) == [(1, 2), None]
            unstarted, _ = asyncio.create_task(sleeper()), unstarted.cancel()
        assert "sleeper() running at" in repr(started)
        assert started.get_stack()[0].f_code.co_name == "sleeper"
        started.cancel(), unstarted.cancel()
        await asyncio.wait([started, unstarted])
        assert (started.cancelled(), unstarted.cancelled(), seen) == (True, True, [1, 1])
        with pytest.raises(TypeError, match="a coroutine was expected"):
            await asyncio.create_task(sleeper)
        with pytest.raises(TypeError, match="'int' and 'str'"):
            await asyncio.create_task(asyncio.to_thread(divmod, 1, ""))

    run_on(loop, main())


@pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio", "eager"])
@pytest.mark.loops
@three_gpus
def test_the_first_scope_of_a_program_may_open_in_a_running_task(loop):
    source = f"""
        import asyncio, anyio
        from threadctx import driver, gpu_context

        async def job(gpu):
            with gpu_context(gpu):
                for _ in range(3):
                    await anyio.sleep(0)
                    print(driver.get_device() == gpu)

        async def main():
            if {loop == "eager"}:
                asyncio.get_running_loop().set_task_factory(vars(asyncio).get("eager_task_factory"))
            async with anyio.create_task_group() as group:
                group.start_soon(job, 1), group.start_soon(job, 2)
                for _ in range(3):
                    print(driver.get_device() is None)
                    await anyio.sleep(0)

        options = {{"use_uvloop": True}} if {loop == "uvloop"} else {{}}
        anyio.run(main, backend="trio" if {loop == "trio"} else "asyncio", backend_options=options)
    """
    assert program(source).stdout.split() == ["True"] * 9


@three_gpus
def test_a_program_with_no_scope_is_untouched():
    source = """
        import asyncio, contextvars, sys
        before = contextvars.Context.run, list(sys.meta_path)
        import threadctx
        binding = threadctx.gpu_context(1)
        asyncio.run(asyncio.sleep(0))
        assert contextvars.Context.run is before[0]
        assert not list(contextvars.copy_context()) and not threadctx.cuda_initialized()
    """
    program(source)


@three_gpus
def test_a_scope_is_refused_where_nothing_could_pause_it():
    @types.coroutine
    def pause():
        yield

    async def plain(waits):
        with gpu_context(1):
            if waits:
                await pause()
            return get_device()

    async def enter():
        async with gpu_context(1):
            await pause()
            return get_device()

    def drive(coroutine):
        with contextlib.closing(coroutine):
            while True:
                try:
                    coroutine.send(None)
                except StopIteration as end:
                    return end.value
                assert get_device() is None

    for coroutine in (plain(True), enter()):
        with pytest.raises(ScopeError, match=r"asyncio, uvloop or trio, or decorate"):
            drive(coroutine)
        assert cuda.stack() == []
    assert drive(plain(False)) == drive(gpu_context(2)(enter)()) == 1


@three_gpus
def test_choosing_a_device_inside_a_task():
    async def switch(choose):
        choose(2)
        return await watch(), await family()

    async def main():
        return await asyncio.gather(switch(driver.set_device), watch())

    with gpu_context(1):  # in a scope, the choice is that task's alone
        assert asyncio.run(main()) == [({2}, {1}), {1}]
    with inherit():
        for choose in (threadctx.bind_thread, driver.set_device):  # otherwise the thread's
            threadctx.bind_thread(1)
            assert (asyncio.run(switch(choose)), cuda.stack()) == (({2}, {2}), [cuda.primary(2)])


@loops
@three_gpus
def test_a_coroutine_sent_from_another_thread(loop):
    async def main():
        running, answers = asyncio.get_running_loop(), []

        def send():
            threadctx.bind_thread(2)
            answers.append(asyncio.run_coroutine_threadsafe(family(), running).result())

        (thread := threading.Thread(target=send)).start()
        await asyncio.to_thread(thread.join)
        return answers

    with inherit():
        assert run_on(loop, main()) == [{2}]


@loops
@three_gpus
def test_what_a_task_drops_cleans_up_on_its_gpu(loop):
    seen = []

    async def body():
        try:
            yield
        finally:
            seen.append(get_device())

    async def start():
        generator = body()
        await generator.asend(None)
        return [generator]

    async def main():
        held = await gpu_context(1)(start)()
        async with gpu_context(2):
            held.clear()
            gc.collect()
            await watch(9)

    run_on(loop, main())
    assert seen == [1]


def test_the_run_command_follows_tasks(tmp_path):
    source = """
        import asyncio, threadctx
        from support.followed import watch

        async def request(gpu):
            async with threadctx.gpu_context(gpu):
                return await asyncio.create_task(watch())

        async def main():
            print(await asyncio.gather(request(0), request(2), watch()))

        asyncio.run(main())
    """
    script = write(tmp_path / "app.py", source)
    done = python("-m", "threadctx", "run", "--device", 1, script, env=simulated_env(3))
    assert done.stdout == "[{0}, {2}, {1}]\n"


@three_gpus
def test_a_loop_in_a_forked_child_does_not_need_the_parents_scope():
    async def main():
        return in_fork(run)

    def run():
        asyncio.events._set_running_loop(None)
        return asyncio.run(watch())

    with gpu_context(1):
        assert in_fork(run) == asyncio.run(main()) == {None}


@pytest.mark.simulated_gpus(2)
def test_a_contexts_values_can_be_copied_and_pickled():
    (request := contextvars.ContextVar("request")).set("abc")

    async def main():
        async with threadctx.borrow_gpu([1]):
            values = {each.name: value for each, value in contextvars.copy_context().items()}
            return copy.deepcopy(values), pickle.loads(pickle.dumps(values))

    assert [values[request.name] for values in asyncio.run(main())] == ["abc", "abc"]
