"""What a watch reports, and how."""

import pickle

import pytest
from support import write
from support.watching import on_one_gpu, on_three_gpus, run

import threadctx


@on_three_gpus
def test_it_names_the_gpu_the_thread_the_line_and_the_remedy(tmp_path, gpus):
    source = """
        def load():
            make(0)  # guilty
        def work():
            load()
        with watch(on_stray=print) as watching, gpu_context(1):
            thread = threading.Thread(target=work, name="lädt 模型 for a long time")
            thread.start(), thread.join()
            make(0), make(1)
        [stray] = watching.strays
        assert (stray.device, stray.thread) == (0, thread.name)
        assert [frame.name for frame in stray.stack] == ["load", "work"]
        assert not stray.already_there and stray.library is None
    """
    saying = ["on cuda0, which the program had not asked", "in work", "inherit_in_threads()"]
    run(tmp_path, source, gpus).expect("guilty", saying=saying)


@on_three_gpus
def test_a_clean_program_gets_no_report(tmp_path, gpus):
    source = """
        with watch(on_stray="raise") as watching:
            with gpu_context("cuda1"):
                make(1)
            with threadctx.GpuThreadPoolExecutor(2, devices=[2]) as pool:
                pool.submit(make, 2).result()
            threadctx.report()
            threadctx.bind_thread(0)
        assert watching.strays == []
    """
    assert run(tmp_path, source, gpus).stderr == ""


@on_one_gpu
def test_each_context_is_reported_once_and_only_while_it_is_watched(tmp_path, gpus):
    source = """
        outer = watch([], on_stray=lambda stray: None)
        with watch([], on_stray=print):
            cuda.cuInit(0)
            make(0)  # primary
            make(0)
            make_private(0)  # private
        make_private(0)
        outer.stop(), outer.stop()
        make_private(0)
        assert len(outer.strays) == 3
        with watch([], on_stray=print):
            make_private(0)  # again
    """
    outcome = run(tmp_path, source, gpus).expect("primary", "private", "again")
    assert outcome.stdout.count("before the watch began") == 1, outcome


@on_three_gpus
def test_older_contexts_are_listed_as_such(tmp_path, gpus):
    source = """
        with gpu_context(1):
            make(2)
        with watch(on_stray=print) as watching:
            make(2)
        [stray] = watching.strays
        assert (stray.device, stray.already_there, stray.stack, stray.thread) == (2, True, [], None)
    """
    run(tmp_path, source, gpus).expect(saying=["already on cuda2", "before the watch began"])


def test_asking_afterwards_excuses_nothing(tmp_path):
    source = """
        sys.setswitchinterval(100)  # so that nothing is judged before the GPU is asked for
        def work():
            ctypes.PyDLL("libcuda.so.1").cuCtxCreate_v2(ctypes.byref(made), 0, 0)  # guilty
            threadctx.driver.set_device(0)
        made = ctypes.c_void_p()
        with watch(on_stray=print):
            cuda.cuInit(0)
            thread = threading.Thread(target=work)
            thread.start(), thread.join()
            make_private(0)
    """
    run(tmp_path, source).expect("guilty")


def test_allowed_takes_targets(tmp_path):
    source = """
        uuid = threadctx.devices()[1].uuid
        cases = [
            (1, [0, 2]), (" CUDA:1 ", [0, 2]), (uuid, [0, 2]), (gpu_context(1), [0, 2]),
            ("0, gpu2", [1]), ({0, 2}, [1]), (iter([0, "cpu"]), [1, 2]), ("all", []),
            ([], [0, 1, 2]), ("cpu", [0, 1, 2]),
        ]
        watches = [watch(allowed, on_stray=id) for allowed, _ in cases]
        assert not threadctx.cuda_initialized()
        for device in range(3):
            gpu_context(device).handle
        for watching, (allowed, expected) in zip(watches, cases):
            assert [stray.device for stray in watching.strays] == expected, allowed
        for wrong in (3, "cdua1", True):
            try:
                watch(wrong)
            except threadctx.DeviceError as error:
                print(error)
    """
    run(tmp_path, source).expect(saying=["no GPU number 3", "'cdua1' is neither", "True is not"])


async def awaited(stray):
    pass


@pytest.mark.parametrize(
    ("on_stray", "error"), [("ignore", ValueError), (None, TypeError), (awaited, TypeError)]
)
def test_a_wrong_on_stray_is_refused(on_stray, error):
    with pytest.raises(error, match=r"^on_stray "):
        threadctx.watch(on_stray=on_stray)


def test_the_warning_comes_at_once_and_points_at_the_line(tmp_path):
    source = """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            watch()
            cuda.cuInit(0)
            line = sys._getframe().f_lineno; make(1)
            while not caught:
                time.sleep(0.01)
        [warning] = caught
        assert warning.category is threadctx.StrayContextWarning
        assert (warning.filename, warning.lineno) == (__file__, line)
    """
    run(tmp_path, source)


def test_errors_wait_for_the_end_of_the_watch(tmp_path):
    source = """
        cuda.cuInit(0)
        def outcome(on_stray, then=int):
            try:
                with watch(on_stray=on_stray):
                    context = ctypes.c_void_p()
                    results = [cuda.cuCtxCreate_v2(ctypes.byref(context), 0, 1)]  # guilty
                    results += [cuda.cuCtxDestroy_v2(context), then()]
            except Exception as error:
                assert results[0] == 0
                return error
        error = outcome(" Raise ")
        assert isinstance(error, threadctx.StrayContextError)
        print(error)
        assert isinstance(outcome(lambda stray: 1 / 0), ZeroDivisionError)
        assert isinstance(outcome("raise", then={}.popitem), KeyError)  # with a warning
        warnings.simplefilter("error")
        assert isinstance(outcome("warn"), threadctx.StrayContextWarning)
        assert isinstance(outcome("raise", then={}.popitem), KeyError)
    """
    run(tmp_path, source).expect("guilty", "guilty")


def test_a_watch_that_nobody_stops_raises_at_exit(tmp_path):
    source = """
        watch(on_stray="raise")
        cuda.cuInit(0)
        make(1)  # guilty
    """
    run(tmp_path, source).expect("guilty", saying=["StrayContextError"])


def test_on_stray_may_use_the_gpu_and_stop_the_watch(tmp_path):
    source = """
        def react(stray):
            gpu_context(2).handle
            watching.stop()
            done.set()
        done, watching = threading.Event(), watch(on_stray=react)
        cuda.cuInit(0), make(1), done.wait(), make(0)
        assert [stray.device for stray in watching.strays] == [1]
    """
    run(tmp_path, source)


@pytest.mark.parametrize("folder", ["site-packages", "vendored"])
def test_the_users_line_comes_before_the_librarys(tmp_path, folder):
    write(
        tmp_path / folder / "eager.py",
        "from __main__ import make\nmake(0)\nlate = lambda: make(1)  # its own",
    )
    if folder == "vendored":
        (tmp_path / folder / "eager-1.dist-info").mkdir()
    source = f"""
        sys.path.append({str(tmp_path / folder)!r})
        with watch(on_stray=print):
            cuda.cuInit(0)
            import eager  # guilty
            thread = threading.Thread(target=eager.late)
            thread.start(), thread.join()
    """
    outcome = run(tmp_path, source).expect("guilty", "its own", saying=['eager.py", line 2'])
    assert "importlib" not in outcome.stdout


def test_lines_are_right_in_every_kind_of_frame(tmp_path):
    source = """
        import asyncio
        def generator():
            yield
            yield make_private(0)  # generator
        async def coroutine():
            await asyncio.sleep(0)
            make_private(0)  # coroutine
        def deep(n):
            return deep(n - 1) if n else make_private(0)  # deep
        with watch(on_stray=print) as watching:
            cuda.cuInit(0)
            list(generator()), asyncio.run(coroutine()), deep(300)
            class Body:
                made = [
                    make_private(0) for _ in "x"  # comprehension
                ]
        assert len(watching.strays[2].stack) == 302
    """
    run(tmp_path, source).expect("generator", "coroutine", "deep", "comprehension")


def test_any_character_may_be_in_a_files_name(tmp_path):
    source = r"""
        name = '/"caf\xe9"\\\n\u6a21\U0001f600\udce9.py'
        with watch(on_stray=id) as watching:
            cuda.cuInit(0)
            exec(compile("make(0)", name, "exec"))
        assert watching.strays[0].stack[0].filename == name
    """
    run(tmp_path, source)


def test_its_errors_can_be_pickled():
    error = pickle.loads(pickle.dumps(threadctx.StrayContextError("text")))
    assert isinstance(error, threadctx.ThreadCtxError) and str(error) == "text"
