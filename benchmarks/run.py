"""Runs the benchmarks whose libraries are installed: python run.py [NAME...]"""

from __future__ import annotations

import argparse
import compileall
import importlib
import importlib.util
import os
import platform

import threadctx

# Name -> the library that it needs. Sharing comes before the pools, which make more contexts.
BENCHMARKS = {
    "start_up": "threadctx",
    "regressions": "threadctx",
    "executor": "threadctx",
    "claims": "threadctx",
    "inheritance": "threadctx",
    "tasks": "threadctx",
    "middleware": "fastapi",
    "scopes": "cupy",
    "adapters": "tensorflow",
    "watching": "threadctx",
    "streams": "cupy",
    "torch_text": "sentence_transformers",
    "torch_cold": "timm",
    "torch_compiled": "torchvision",
    "torch_serving": "batched",
    "torch_recipes": "peft",
    "torch_http": "torch",
    "torch_quick_starts": "torch",
    "theano_sharing": "theano",
    "theano_training": "keras",
    "theano_pools": "theano",
    "theano_replay": "keras",
    "theano_fit": "keras",
    "theano_quick_start": "keras",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS))
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    if names == ["theano_replay"]:  # its narrow model has 16 streams
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    # As pip does. Under PYTHONDONTWRITEBYTECODE, each timed import would compile the source.
    compileall.compile_dir(threadctx.__path__[0], quiet=1)
    state = threadctx.report()
    if not state["devices"]:
        parser.error("the benchmarks need a GPU")
    gpu, driver = state["devices"][0]["name"], state["driver_version"]
    print(f"{gpu}, CUDA {driver}, Python {platform.python_version()}. Medians and quartiles.")
    for name in sorted(names, key=list(BENCHMARKS).index):
        if importlib.util.find_spec(BENCHMARKS[name]) is None:
            print(f"\n{name}: skipped, since {BENCHMARKS[name]} is not installed")
            continue
        module = importlib.import_module(name)
        print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
        module.main()


if __name__ == "__main__":
    main()
