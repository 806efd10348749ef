import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from support import on_thread, python, write

from threadctx import driver, gpu_context, inherit_in_threads, make_initializer
from threadctx.testing import simulated_env


@pytest.mark.simulated_gpus(3)
@pytest.mark.only_gpus(1, 2)
def test_every_kind_of_thread_inherits():
    seen = []

    def note():
        seen.append(driver.get_device())

    class Subclass(threading.Thread):
        def run(self):
            note()

    threads = [Subclass(), threading.Timer(0, note), threading.Thread(target=note)]
    threads.append(threading.Thread())
    threads[-1].run = note
    with inherit_in_threads(), gpu_context(2):
        for thread in threads:
            thread.start()
            thread.join()
        on_thread(on_thread, note)
        with ThreadPool(1) as pool:
            pool.apply(note)
        with ThreadPoolExecutor(1, initializer=make_initializer(1)) as pool:
            pool.submit(note).result()
    assert seen == [2] * 6 + [1]
    assert ["run" in vars(thread) for thread in threads] == [False, False, False, True]


@pytest.mark.simulated_gpus(2)
def test_it_holds_until_every_caller_has_stopped():
    first, second = inherit_in_threads(), inherit_in_threads()
    assert on_thread(driver.get_device) is None
    driver.set_device(1)
    first.stop()
    first.stop()
    assert on_thread(driver.get_device) == 1
    second.stop()
    assert on_thread(driver.get_device) is None


PROGRAM = """
    import pickle, sys, threading
    from threadctx import driver
    import neighbour

    class Pickled: pass

    def work():
        threading.main_thread().join()
        pickle.dumps(Pickled())
        print(driver.get_device(), __name__, sys.argv[1:])

    if "late" in sys.argv:
        driver.set_device(2)
    threading.Thread(target=work).start()
    sys.exit(3)
"""


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ["--device", "CUDA:1", "app.py", "-m", "--device", "x y"],
            "1 __main__ ['-m', '--device', 'x y']",
        ),
        (["--device", "1", "-m", "app", "--flag", "a"], "1 __main__ ['--flag', 'a']"),
        (["--device", "1", "app.py", "late"], "2 __main__ ['late']"),
        (["app.py", "late"], "2 __main__ ['late']"),
        (["--", "app.py"], "None __main__ []"),
    ],
)
def test_the_run_command(tmp_path, arguments, expected):
    write(tmp_path / "app.py", PROGRAM)
    write(tmp_path / "neighbour.py", "")
    done = python(
        "-m", "threadctx", "run", *arguments, env=simulated_env(3), cwd=tmp_path, status=3
    )
    assert done.stdout.strip() == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a script"),
        (["missing.py"], "no script 'missing.py'"),
        (["--device", "cuda5", "-m", "this"], "no GPU number 5"),
    ],
)
def test_the_run_command_explains_bad_input(arguments, message):
    error = python("-m", "threadctx", "run", *arguments, env=simulated_env(), status=2).stderr
    assert message in error
    assert "Traceback" not in error


@pytest.mark.theano
def test_the_run_command_when_theano_is_imported_later(tmp_path):
    source = """
        from support import cuda, import_theano, on_thread
        import numpy
        theano = import_theano("device=cuda1")
        print(cuda.device_of(on_thread(theano.shared, numpy.ones(3)).container.value.gpudata))
        print(cuda.has_primary(0))
    """
    script = write(tmp_path / "app.py", source)
    assert python("-m", "threadctx", "run", script, env=simulated_env(2)).stdout == "1\nFalse\n"
