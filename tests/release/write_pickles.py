"""Prints pickles-VERSION.json for the threadctx that is installed. Run it once for each release:

threadctx simulate --gpus 2 -- python write_pickles.py
"""

import base64
import importlib
import json
import pickle

import threadctx

INTEGRATIONS = "asgi", "celery", "gunicorn", "keras", "theano", "torch", "wsgi"
MODULES = ["", ".adapters", ".driver", ".testing", *(f".integrations.{n}" for n in INTEGRATIONS)]
UNPICKLABLE = "compile_lock", "post_fork", "pre_fork"


def by_reference():
    modules = [importlib.import_module(f"threadctx{name}") for name in MODULES]
    named = {f"{m.__name__}:{name}": getattr(m, name) for m in modules for name in m.__all__}
    return {
        n: thing for n, thing in named.items() if callable(thing) and not n.endswith(UNPICKLABLE)
    }


def strays():
    threadctx.driver.primary_context(1)
    with threadctx.watch([], on_stray=id) as watching:
        threadctx.driver.primary_context(0)
    # The standard library's frames unpickle only in the Python that pickled them.
    vars(watching.strays[1]._culprit).update(stack=(), inside=())
    return watching.strays


def reason():
    """A key of a Theano pool's stats()."""
    from threadctx._libraries.theano.pool.recordable import OpReason

    text = OpReason("Print is not known to be safe to record")
    text.op = "Print"
    return text


def by_value():
    plain_errors = (
        *("ThreadCtx", "NoDriver", "Device", "NoContext"),
        *("Fork", "Scope", "StrayContext", "PoolFull"),
    )
    return {
        "strays": strays(),
        "captured binding": threadctx.gpu_context(1)(threadctx.capture)(),
        "StrayContextWarning": threadctx.StrayContextWarning("text"),
        "binding": threadctx.gpu_context(" GPU:1 "),
        "cpu binding": threadctx.gpu_context("cpu"),
        "bus binding": threadctx.gpu_context("0000:1A:00.0"),
        "device": threadctx.Device(1, "H100", "GPU-fe6a", "0000:1A:00.0", 1 << 36),
        "initializer": threadctx.make_initializer("cuda1"),
        "dealing initializer": threadctx.make_initializer([0, 1]),
        "borrowing": threadctx.borrow_gpu([1], per_gpu=2, timeout=60),
        "loader's cache": threadctx.load_once(dict).preload,
        "reason": reason(),
        "inheritance": threadctx.inherit_in_threads(),
        **{f"{name}Error": getattr(threadctx, f"{name}Error")("text") for name in plain_errors},
        "DriverError": threadctx.DriverError("text", 2, "CUDA_ERROR_OUT_OF_MEMORY", "cuMemAlloc"),
        "StackRepairedWarning": threadctx.StackRepairedWarning("text"),
    }


def encoded(things):
    return {
        name: [base64.b64encode(pickle.dumps(thing, protocol)).decode() for protocol in (2, 5)]
        for name, thing in things.items()
    }


if __name__ == "__main__":
    stored = {"references": encoded(by_reference()), "values": encoded(by_value())}
    print(json.dumps(stored, indent=1))
