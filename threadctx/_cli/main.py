"""Reads the command line, and runs the command that it names."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import shutil
from collections.abc import Sequence

import threadctx
from threadctx import _libraries
from threadctx._cli.claim import become, run_on_a_gpu
from threadctx._cli.run import run_as_main, start_theano_on
from threadctx.testing._simulator import DRIVERS, MAX_GPUS, simulated_env


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    status: int = options.handler(options)
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="threadctx", description=threadctx.__doc__)
    parser.add_argument("--version", action="version", version=threadctx.__version__)
    commands = parser.add_subparsers(required=True, metavar="{claim,doctor,run,simulate}")

    claim = commands.add_parser("claim", help="wait for a GPU, and run a command on it")
    claim.add_argument("--devices", default="all", help="the GPUs to choose from, with commas")
    claim.add_argument("--count", type=int, default=1, metavar="N", help="take N GPUs at once")
    claim.add_argument("--per-gpu", type=int, metavar="N", help="wait for one with under N claims")
    claim.add_argument("--min-free-memory", metavar="SIZE", help="wait for this much, as in 8GiB")
    claim.add_argument("--timeout", type=float, metavar="SECONDS", help="then exit with 124")
    claim.add_argument("--numbers", action="store_true", help="name the GPU by number, not UUID")
    claim.add_argument("command", nargs=argparse.REMAINDER, help="-- COMMAND [ARGUMENTS]")
    claim.set_defaults(handler=_claim, parser=claim)

    doctor = commands.add_parser("doctor", help="describe the GPUs, or find what starts CUDA")
    doctor.add_argument("--json", action="store_true", help="print JSON")
    doctor.add_argument(
        "--changes", action="store_true", help="also list what threadctx changes in other libraries"
    )
    doctor.add_argument(
        "--import",
        dest="module",
        help="import MODULE in a new process; exit 1 if that initialises CUDA, 2 if it fails",
    )
    doctor.set_defaults(handler=_doctor)

    run = commands.add_parser("run", help="run a program whose threads and tasks inherit their GPU")
    run.add_argument("--device", help="bind the main thread, and Theano, to this GPU")
    run.add_argument(
        "--watch", action="store_true", help="name each line that makes a context on another GPU"
    )
    run.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and arguments")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")
    run.set_defaults(handler=_run, parser=run)

    simulate = commands.add_parser("simulate", help="run a command on simulated GPUs")
    simulate.add_argument("--gpus", type=int, default=1, help=f"0 to {MAX_GPUS} (default 1)")
    simulate.add_argument("--driver", default=DRIVERS[-1], help=f"CUDA {', '.join(DRIVERS)}")
    simulate.add_argument("command", nargs=argparse.REMAINDER, help="-- COMMAND [ARGUMENTS]")
    simulate.set_defaults(handler=_simulate, parser=simulate)
    return parser


def _without_separator(words: list[str]) -> list[str]:
    return words[1:] if words[:1] == ["--"] else words


def _command_of(options: argparse.Namespace) -> list[str]:
    command, start = _without_separator(options.command), options.parser.prog
    if not command:
        options.parser.error(f"give a command, as in: {start} -- python app.py")
    if command[0].endswith(".py") and not shutil.which(command[0]):
        options.parser.error(
            f"{command[0]} is not a program. Put python before it: "
            f"{start} -- python {shlex.join(command)}"
        )
    return command


def _claim(options: argparse.Namespace) -> int:
    run_on_a_gpu(_command_of(options), options)


def _doctor(options: argparse.Namespace) -> int:
    from threadctx._doctor import imports, table

    if options.module is None:
        report = threadctx.report()
        for problem, remedy in _libraries.problems_of_installed() if report["devices"] else ():
            report["findings"].append({"problem": problem, "remedy": remedy})
        print(
            json.dumps(report, indent=2)
            if options.json
            else table.describe(report, options.changes)
        )
        return 0
    outcome = imports.investigate(options.module)
    print(json.dumps(outcome, indent=2) if options.json else imports.describe(outcome))
    return 2 if outcome["error"] else int(outcome["initialized"])


def _run(options: argparse.Namespace) -> int:
    is_module = options.module is not None
    words = [*options.module, *options.script] if is_module else _without_separator(options.script)
    if not words:
        options.parser.error("give a script, or -m and a module")
    if not is_module and re.fullmatch(r"python[\d.]*t?", os.path.basename(words[0])):
        rest = shlex.join(words[1:]) or "app.py"
        options.parser.error(f"leave out {words[0]}, as in: threadctx run {rest}")
    if not is_module and not os.path.exists(words[0]):
        options.parser.error(f"there is no script {words[0]!r}; for a module, use -m")
    if options.device is not None:
        try:
            threadctx.bind_thread(options.device)
        except threadctx.ThreadCtxError as error:
            options.parser.exit(2, f"threadctx run: {error}\n")
        if (device := threadctx.driver.get_device()) is not None:
            start_theano_on(device)
    if options.watch:  # after the main thread is bound, so that children are allowed that GPU too
        from threadctx._watch import whole_program

        whole_program.watch_with_children()
    threadctx.inherit()
    run_as_main(words, is_module)
    return 0


def _simulate(options: argparse.Namespace) -> int:
    command = _command_of(options)
    try:
        env = simulated_env(options.gpus, driver=options.driver)
    except (ValueError, threadctx.ThreadCtxError) as error:
        options.parser.error(str(error))
    become(command, env, options.parser.prog)
