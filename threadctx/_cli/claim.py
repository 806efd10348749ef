"""`threadctx claim`: waits for a GPU, and then becomes the command."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import select
import shutil
import signal
import sys
from typing import NoReturn

from threadctx._errors import ThreadCtxError

# Exit statuses, as in `timeout` and `env`, which a command is unlikely to use itself.
_TIMED_OUT, _FAILED, _NOT_RUNNABLE, _NOT_FOUND = 124, 125, 126, 127
_PIDFD_OPEN = 434  # on every architecture


def run_on_a_gpu(command: list[str], options: argparse.Namespace) -> NoReturn:
    from threadctx._gpus import children, claiming, probing, waiting

    parser: argparse.ArgumentParser = options.parser
    try:
        terms = waiting.Terms(
            options.per_gpu, options.min_free_memory, options.timeout, options.count
        )
    except ValueError as error:
        parser.error(str(error))
    if not shutil.which(command[0]) and not os.path.exists(command[0]):  # before any wait
        parser.exit(_NOT_FOUND, f"{parser.prog}: cannot run {command[0]!r}: it was not found\n")
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    env = dict(os.environ)
    try:
        claim = waiting.wait_for(children.gpus_of(options.devices), terms, probing.gives_context)
        children.apply(children.edits_for(claim.gpus, env, options.numbers), env)
        _keep_while_this_lives(claim.inheritable_copies())
    except (OSError, ThreadCtxError) as error:
        status = _TIMED_OUT if isinstance(error, TimeoutError) else _FAILED
        parser.exit(status, f"{parser.prog}: {error}\n")
    env[claiming.SHARED_VARIABLE] = claim.as_variable()
    become(command, env, parser.prog)


def _keep_while_this_lives(files: list[int]) -> None:
    """The command may close any descriptor, so a process that is not its child holds them too."""
    job = ctypes.CDLL(None).syscall(_PIDFD_OPEN, os.getpid(), 0)  # not every Python has it in `os`
    if job < 0:
        return  # Linux before 5.3
    if (go_between := os.fork()) == 0:
        try:
            os.setsid()
            os.chdir("/")
            for file in set(map(int, os.listdir("/proc/self/fd"))) - {job, *files}:
                with contextlib.suppress(OSError):
                    os.close(file)
            if os.fork() == 0:
                end = select.poll()
                end.register(job, select.POLLIN)
                end.poll()
        finally:
            os._exit(0)
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(go_between, 0)


def become(command: list[str], env: dict[str, str], program: str) -> NoReturn:
    """With no process in between, signals and the exit status are the command's own."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        print(f"{program}: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_RUNNABLE)
