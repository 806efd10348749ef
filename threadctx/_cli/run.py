"""Runs a script or a module in this process, as `python` itself would."""

from __future__ import annotations

import os
import runpy
import sys
from collections.abc import Callable

from threadctx._patching.import_hook import around_import


def start_theano_on(device: int) -> None:
    """If the program imports Theano. It may set flags of its own before that."""

    def start(execute: Callable[[], None]) -> None:
        from threadctx._libraries.theano import startup

        startup.import_on(f"cuda{device}", execute)

    around_import("theano", start)


def run_as_main(argv: list[str], is_module: bool) -> None:
    sys.argv, name = argv, argv[0]
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [folder]
    # runpy's public functions take `__main__` back on return, while threads may still need it.
    main_module = sys.modules["__main__"] = type(sys)("__main__")
    if is_module:
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    elif os.path.isdir(name) or not name.endswith(".py"):
        runpy.run_path(name, run_name="__main__")
    else:
        main_module.__file__ = os.path.abspath(name)
        with open(name, "rb") as source:
            code = compile(source.read(), main_module.__file__, "exec", dont_inherit=True)
        exec(code, vars(main_module))
