"""What has been released. An entry goes only with an upgrade step in the changelog."""

import inspect
import json
import pkgutil

import pytest
from support import python, write

import threadctx
from threadctx import driver
from threadctx.testing import simulated_env

KERAS_METHODS = (
    *("evaluate", "evaluate_generator", "test_on_batch"),
    *("fit", "fit_generator", "train_on_batch"),
)
POOL_OPTIONS = "max_batch_size=None, max_waiting=None"
THEANO_OPTIONS = f"size, *, devices=None, private_streams=False, replay=False, {POOL_OPTIONS}"


def pool_methods(pool):
    calls = dict.fromkeys(("submit", "acall", "warm_up"), "self, /, *args, **kwargs")
    methods = {**calls, "map": "self, items, /", "stats": "self", "close": "self"}
    return {f"{pool}.{name}": parameters for name, parameters in methods.items()}


SIGNATURES = {
    "threadctx": {
        "bind_thread": "target",
        "gpu_context": "target",
        "capture": "",
        "child_env": "target, env=None, *, numbers=False",
        "claim_gpu": "devices='all', *, per_gpu=None, min_free_memory=0, timeout=None, count=1, "
        "numbers=False",
        "borrow_gpu": "devices='all', *, per_gpu=1, min_free_memory=0, timeout=None",
        "failing_gpus": "",
        "ReplicaPool": f"loader, size=None, *, devices=None, {POOL_OPTIONS}",
        "ReplicaPool.reload": "self",
        **pool_methods("ReplicaPool"),
        "inherit": "",
        "load_once": "loader, *, parallel=False",
        "unbind_thread": "",
        "watch": "allowed=None, *, on_stray='warn'",
        "GpuProcessPoolExecutor.broadcast": "self, fn, /, *args, **kwargs",
        "cuda_initialized": "",
        "current_stream": "",
        "devices": "",
        "inherit_in_threads": "",
        "make_initializer": "target=None",
        "report": "",
        "Device": "index, name, uuid, pci_bus_id, total_memory",
        "DriverError": "message, code, name, call",
        "GpuProcessPoolExecutor": "max_workers=None, *, devices='all', initializer=None, "
        "initargs=(), max_tasks_per_child=None, mp_context=None, numbers=False",
        "GpuProcessPoolExecutor.submit": "self, fn, /, *args, **kwargs",
        "GpuThreadPoolExecutor": "max_workers=None, thread_name_prefix='', initializer=None, "
        "initargs=(), *, devices=None, private_streams=False",
        "GpuThreadPoolExecutor.submit": "self, fn, /, *args, **kwargs",
        "GpuThreadPoolExecutor.map": "self, fn, *iterables, timeout=None, chunksize=1",
    },
    "threadctx.integrations.theano": {
        "use": "device=None, *, contexts=None",
        "compile_lock.acquire": "blocking=True, timeout=-1",
        "compile_lock.release": "",
        "FunctionPool": f"function, {THEANO_OPTIONS}",
        **pool_methods("FunctionPool"),
        "FunctionPool.session": "self",
        "FunctionPool.updating": "self",
    },
    "threadctx.integrations.keras": {
        "ModelPool": f"model, {THEANO_OPTIONS}",
        "ModelPool.predict_generator": "self, generator, *args, **kwargs",
        **pool_methods("ModelPool"),
        **{f"ModelPool.{name}": "self, *args, **kwargs" for name in KERAS_METHODS},
        "ModelPool.predict": "self, x, *args, **kwargs",
        "ModelPool.predict_on_batch": "self, x",
        "ModelPool.reset_states": "self",
        "ModelPool.session": "self",
        "ModelPool.updating": "self",
    },
    "threadctx.integrations.torch": {
        "ModelPool": f"model, size=None, *, devices=None, replay=False, {POOL_OPTIONS}",
        "ModelPool.updating": "self",
        **pool_methods("ModelPool"),
    },
    "threadctx.integrations.celery": {
        "use_gpus": "app, devices='all', *, numbers=False",
        "load_once": "loader, *, parallel=False",
    },
    "threadctx.integrations.gunicorn": {
        "load_once": "loader, *, parallel=False",
        "make_hooks": "devices='all', *, numbers=False",
        "post_fork": "server, worker",
        "pre_fork": "server, worker",
    },
    "threadctx.integrations.asgi": {"GpuMiddleware": "app, devices='all'"},
    "threadctx.integrations.wsgi": {"GpuMiddleware": "app, devices='all'"},
    "threadctx.adapters": {
        "register": "module_name, adapter_class",
        "Adapter": "library",
        "Adapter.scope": "self, device",
        "Adapter.as_target": "self, thing",
        "Adapter.scope_for": "self, binding",
        "Adapter.use_stream": "self, stream",
        "Adapter.gpus_holding": "self, thing",
        **{
            f"Adapter.{name}": "self"
            for name in ("current_device", "current_streams", "describe", "free_cache", "prepare")
        },
    },
    "threadctx.testing": {
        "AdapterSuite": "",
        "inject_error": "call, code, *, after=0, times=1",
        "simulated_env": "gpus=1, env=None",
    },
}
BASES = {
    "ThreadCtxError": (Exception,),
    "NoDriverError": (threadctx.ThreadCtxError,),
    "DeviceError": (threadctx.ThreadCtxError, ValueError),
    "NoContextError": (threadctx.ThreadCtxError,),
    "ForkError": (threadctx.ThreadCtxError,),
    "ScopeError": (threadctx.ThreadCtxError,),
    "PoolFullError": (threadctx.ThreadCtxError,),
    "DriverError": (threadctx.ThreadCtxError,),
    "StackRepairedWarning": (RuntimeWarning,),
    "StrayContextError": (threadctx.ThreadCtxError,),
    "StrayContextWarning": (RuntimeWarning,),
}
REPORT_KEYS = {
    *("driver_version", "simulator", "cuda_visible_devices", "devices", "cuda_initialized"),
    *("forked_too_late", "fork_safe", "threads", "libraries", "findings"),
    *("claims_folder", "claims", "changes", "failing_gpus"),
}


def released_signatures():
    for module, names in SIGNATURES.items():
        marks = [pytest.mark.celery] if module.endswith("celery") else []
        for name, parameters in names.items():
            yield pytest.param(f"{module}:{name}", parameters, marks=marks, id=f"{module}:{name}")


@pytest.mark.parametrize(("name", "parameters"), list(released_signatures()))
def test_released_calls_still_fit(name, parameters):
    then = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    now = inspect.signature(pkgutil.resolve_name(name)).parameters
    for position, old in enumerate(then.values()):
        assert now[old.name].kind == old.kind
        assert old.default in (old.empty, now[old.name].default)  # gaining one breaks no call
        assert old.kind >= old.KEYWORD_ONLY or list(now).index(old.name) == position
    for new in (now[name] for name in now.keys() - then.keys()):
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)


@pytest.mark.simulated_gpus(2)
def test_compiled_names_and_their_keywords():
    binding = threadctx.gpu_context(target=1)
    assert isinstance(binding, threadctx.Binding)
    assert (binding.device, binding.handle) == (1, driver.primary_context(n=1))
    assert binding(function=driver.current_context)() == binding.handle
    driver.set_device(n=0)
    driver.push_context(handle=binding.handle)
    assert (driver.synchronize(), driver.pop_context()) == (None, binding.handle)
    assert driver.get_device() == 0


@pytest.mark.parametrize("name", BASES)
def test_errors_keep_their_bases(name):
    assert all(issubclass(getattr(threadctx, name), base) for base in BASES[name])


def test_a_star_import_gives_the_released_names():
    top_level = {name for name in SIGNATURES["threadctx"] if "." not in name}
    assert {*top_level, *BASES, "Binding", "driver", "gpu_context"} <= set(threadctx.__all__)


def test_a_pools_stats_keep_their_keys():
    with threadctx.ReplicaPool(lambda: abs) as pool:
        keys = pool.stats().keys()
    assert keys >= {"calls", "batches", "waiting", "devices", "not_batched_because"}


def test_commands_and_flags(tmp_path):
    def run(*arguments):
        return python("-m", "threadctx", *arguments, env=simulated_env(2), cwd=tmp_path).stdout

    script = write(tmp_path / "job.py", "import threadctx; print(threadctx.driver.get_device())")
    assert run("--version").strip() == threadctx.__version__
    assert "cuda1" in run("doctor")
    assert json.loads(run("doctor", "--json")).keys() >= REPORT_KEYS
    assert json.loads(run("doctor", "--import", "json", "--json"))["initialized"] is False
    assert (
        run("run", "--device", "cuda1", script) == run("run", "--device", 1, "-m", "job") == "1\n"
    )
    assert run("run", "--watch", "--device", 1, script) == "1\n"
    claim = "claim", "--devices", "1", "--per-gpu", 1, "--timeout", 60, "--numbers"
    assert run(*claim, "--", "printenv", "CUDA_VISIBLE_DEVICES") == "1\n"
    claim = "claim", "--count", 2, "--min-free-memory", 0, "--numbers"
    assert run(*claim, "--", "printenv", "CUDA_VISIBLE_DEVICES") == "0,1\n"
    assert run("simulate", "--gpus", 3, "--", "printenv", "THREADCTX_SIMULATED_GPUS") == "3\n"


def test_pytest_markers(pytestconfig):
    registered = {line.partition(":")[0] for line in pytestconfig.getini("markers")}
    assert registered >= {
        *("simulated_gpus(n)", "fresh_process", "no_leaked_context"),
        *("only_gpus(*targets)", "no_cuda_init"),
    }
