"""One worker of GpuProcessPoolExecutor: a new interpreter that sees one GPU, and its pipe."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import operator
import pickle
import signal
import sys
from collections.abc import Callable
from concurrent.futures.process import (  # type: ignore[attr-defined, unused-ignore]
    BrokenProcessPool,
    _ExceptionWithTraceback,
)
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any

from threadctx._driver import cuda_api
from threadctx._driver.devices import Device
from threadctx._driver.listing import PACKAGE_PARENT
from threadctx._errors import DeviceError, DriverError
from threadctx._gpus import children, claims
from threadctx._gpus.children import EnvEdits
from threadctx._gpus.claiming import Claim
from threadctx._gpus.sticky_errors import sticky_error
from threadctx._pickling import ResultOf
from threadctx._scope.calls import run_task
from threadctx._scope.scope import Binding

Invocation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def pickled(thing: object) -> bytes:
    """Copies the view that `dumps` gives, since collecting it can raise BufferError (3.14)."""
    return bytes(ForkingPickler.dumps(thing))


class Worker:
    """The parent's side. Making one raises DriverError if its GPU gives no context."""

    def __init__(
        self,
        claim: Claim,
        edits: EnvEdits,
        initializer: Callable[[], object] | None,
        catch_up: Callable[[Callable[[bytes], object]], None],
    ) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = _Process(target=_serve, args=(theirs, claim.gpu, initializer))
        self.process.edits = edits
        self.has_sticky_error = False
        with theirs:
            self.process.start()
        try:
            claim.rename(self.process.pid or 0)
            if no_context := self._receive():
                raise no_context
            try:
                self._take_outcome()
            except BaseException as error:
                raise BrokenProcessPool(f"A worker could not start: {error!r}") from error
            catch_up(self.run)
        except BaseException:
            self.stop()
            raise

    def is_usable(self) -> bool:
        return not self.has_sticky_error and self.process.is_alive()

    def run(self, pickled_call: bytes) -> Any:
        with contextlib.suppress(OSError):  # receiving says what became of it
            self._pipe.send_bytes(pickled_call)
        return self._take_outcome()

    def _take_outcome(self) -> Any:
        self.has_sticky_error, outcome = self._receive()
        has_failed, value = pickle.loads(outcome)
        if has_failed:
            raise value
        return value

    def _receive(self) -> Any:
        with contextlib.suppress(EOFError, OSError):
            # A process that it forked may hold the pipe open after it has died.
            while not self._pipe.poll(1) and self.process.is_alive():
                pass
            if self._pipe.poll():
                return self._pipe.recv()
        self.process.join()
        raise BrokenProcessPool(f"A worker ended abruptly, with status {self.process.exitcode}.")

    def stop(self) -> None:
        with self._pipe, contextlib.suppress(OSError):
            self._pipe.send_bytes(b"")
        # After a sticky error, libraries may hang as they clean up.
        self.process.join(5 if self.has_sticky_error else None)
        self.process.kill()
        self.process.join()
        # Its descriptors, which an error's traceback would keep. The public close() races.
        self.process._popen.close()  # type: ignore[attr-defined]


def _serve(pipe: Connection, gpu: Device, initializer: Callable[[], object] | None) -> None:
    try:
        binding = children.keeping_own_context(claims.adopt(gpu))
        binding.handle  # noqa: B018
    except DriverError as error:
        return pipe.send(error)
    except DeviceError as error:  # the parent listed it, so it has gone since
        return pipe.send(DriverError(str(error), 100, "CUDA_ERROR_NO_DEVICE", "cuInit"))
    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        pipe.send(None)
        outcome = _attempt(binding, _initialize, initializer)
        while True:
            # Ctrl-C reaches the whole group, and is meant for the tasks.
            on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)
            pipe.send(outcome)
            if not (call := pipe.recv_bytes()):
                return None
            signal.signal(signal.SIGINT, on_interrupt)
            outcome = _attempt(binding, _run_pickled, call)
            del call
    return None


def _initialize(initializer: Callable[[], object] | None) -> None:
    if initializer is not None:
        initializer()


def _run_pickled(call: bytes) -> Any:
    function, args, kwargs = pickle.loads(call)
    return function(*args, **kwargs)


def _attempt(binding: Binding, run: Callable[[Any], Any], call: Any) -> tuple[bool, bytes]:
    """Whether the process has a sticky error now, and the pickled outcome."""
    try:
        result = run_task(binding, run, (call,))
        # A kernel that is still running must not fail the next task in place of this one.
        if not sticky_error(binding) and (unseen := sticky_error(binding, wait=True)):
            raise unseen
        outcome = pickled((False, result))
    except BaseException as error:
        outcome = _pickle_error(error)
    return sticky_error(binding, wait=True) is not None, outcome


def _pickle_error(error: BaseException) -> bytes:
    try:
        return pickled((True, _ExceptionWithTraceback(error, error.__traceback__)))  # type: ignore[arg-type, unused-ignore]
    except Exception as unpicklable:
        return _pickle_error(unpicklable)


class _Process(SpawnProcess):
    """multiprocessing takes no environment, and changing ours would race with other threads.

    But a child unpickles its name before it imports the main script, and again afterwards. So the
    name's pickle sets the variables, and first sys.path, which the child does not have yet.

    It also has the driver read the variables, with no context, because a script that chooses its
    GPUs at the top does so again in each worker.
    """

    edits: EnvEdits

    @staticmethod
    def _Popen(process: Any) -> Any:
        path = ResultOf(getattr, ResultOf(importlib.import_module, "sys"), "path")
        calls = [
            ResultOf(operator.setitem, path, slice(None), [*sys.path, PACKAGE_PARENT]),
            ResultOf(children.narrow_this_process, process.edits),
        ]
        if dict(process.edits)["CUDA_VISIBLE_DEVICES"]:
            calls.append(ResultOf(cuda_api.initialize_quietly))
        name, process._name = process.name, ResultOf(operator.getitem, [*calls, process.name], -1)
        try:
            return SpawnProcess._Popen(process)
        finally:
            process.name = name  # whoever copied that name would set their own environment
