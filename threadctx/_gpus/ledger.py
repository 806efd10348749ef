"""The host's record of claims, which is the kernel's list of locks on one folder.

A claim is a read lock on one byte of the folder itself, and the byte's offset says which GPU and
which process. Nothing in the folder is ever opened, read or written. So no user needs write
permission, no link or junk can mislead, and a claim cannot outlive its holder.

Each name, such as a GPU's UUID, has a range of offsets. Locks that are not claims are called marks.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import resource
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from random import SystemRandom  # the shared generator belongs to the program, which may seed it

from threadctx._errors import ThreadCtxError

FOLDER_VARIABLE = "THREADCTX_CLAIMS_DIR"
# Every user can read it, and none can remove or replace it. Services get a /tmp of their own.
_USUAL_FOLDER = "/dev/shm"
# Any other folder may be removed while it is in use, so its locks are repeated on this one.
_ANCHOR = "/"

# These locks belong to a descriptor. The older kind would go when the process closed any other
# descriptor of the folder. Not every build of Python has their names.
_F_OFD_GETLK, _F_OFD_SETLK = 36, 37
_FLOCK = struct.Struct("hhqqi4x")

# An offset is a hash of the GPU's UUID, then a tag for the PID namespace, then the process.
_PIDS = 1 << 22
_TAGS = 1 << 12
RANGE = _TAGS * _PIDS
_RANGES = 1 << 28

_CHOOSING_LOCK = "the turn to choose"  # hashed like a GPU's UUID; all versions share this text
_PATIENCE_SECONDS = 5.0

_open: set[Ledger] = set()
_no_fork = threading.RLock()


def folder() -> str:
    return os.path.expanduser(os.environ.get(FOLDER_VARIABLE) or _USUAL_FOLDER)


class Ledger:
    """A view of everyone else's locks, which can hold some of its own until it is closed."""

    def __init__(self, *, may_create: bool = True) -> None:
        self._folder = folder()
        self._files: dict[int, str] = {}  # a descriptor, and what comes before each name there
        try:
            with _no_fork:
                _open.add(self)
                self._open_folders(may_create)
        except OSError as error:
            self.close()
            raise self._unusable(error) from error

    def _open_folders(self, may_create: bool) -> None:
        path = os.path.realpath(self._folder)
        is_usual = path == os.path.realpath(_USUAL_FOLDER)
        if may_create or os.path.lexists(self._folder):
            _create(self._folder)
            file = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
            self._files[file] = ""
            if not is_usual:
                with contextlib.suppress(OSError):  # systemd's cleaner spares a folder that has one
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        if not is_usual:
            with contextlib.suppress(PermissionError):
                self._files[os.open(_ANCHOR, os.O_RDONLY | os.O_DIRECTORY)] = f"{path}\0"

    @property
    def is_open(self) -> bool:
        return bool(self._files)

    def close(self) -> None:
        with _no_fork:
            _open.discard(self)
            while self._files:
                os.close(self._files.popitem()[0])

    def marks(self, name: str, end: int = RANGE) -> Iterator[range]:
        """The locks that others hold under a name, before `end`, in no order."""
        unsearched = [(0, end)]
        while unsearched:  # the kernel names any one lock in a range
            start, end = unsearched.pop()
            if start < end and (lock := self._find(name, start, end)):
                yield lock
                unsearched += [(start, lock.start), (lock.stop, end)]

    def mark(self, name: str, start: int = 0, length: int = 1) -> None:
        for file in self._files:
            self._ask(file, _F_OFD_SETLK, fcntl.F_RDLCK, name, start, length)

    def unmark(self, name: str, start: int = 0, length: int = RANGE) -> None:
        for file in self._files:
            self._ask(file, _F_OFD_SETLK, fcntl.F_UNLCK, name, start, length)

    def places(self, uuid: str) -> list[int]:
        """The place of each claim that others hold on a GPU."""
        return sorted(lock.start for lock in self.marks(uuid))

    def hold(self, uuid: str, pid: int, *, is_loan: bool = False) -> int:
        """Claims a GPU in the name of a process or a thread, and returns the claim's place.

        A loan leaves the usual place free, since that says that the process itself has the GPU.
        """
        tag = _namespace_tag()
        # The holder may have other claims, or another container the same tag and number.
        for other_tag in range(tag + is_loan, tag + _TAGS):
            place = other_tag % _TAGS * _PIDS + pid
            if not self._find(uuid, place, place + 1):
                break
        if other_tag != tag:
            self.mark(_true_tag(uuid, place))
        self.mark(uuid, place)
        return place

    def pid_at(self, uuid: str, place: int) -> tuple[int, bool]:
        """The holder's number, and whether that means the same process here."""
        is_here = place // _PIDS == _namespace_tag() or any(self.marks(_true_tag(uuid, place)))
        return place % _PIDS, is_here

    def inheritable_copies(self) -> list[int]:
        """Descriptors that hold the same locks, above the low numbers that scripts reuse."""
        lowest = min(100, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        return [fcntl.fcntl(file, fcntl.F_DUPFD, lowest) for file in self._files]

    @contextlib.contextmanager
    def choosing_lock(self) -> Iterator[None]:
        """Lets claimants choose one at a time. A holder that has stalled is passed over."""
        own = place_of(threading.get_native_id())
        ahead, started = None, time.monotonic()
        since = started
        try:
            while True:
                # Read locks do not exclude each other: we hold this one if nobody else asks for it.
                if not (other := self._find(_CHOOSING_LOCK)):
                    self.mark(_CHOOSING_LOCK, own)
                    if not (other := self._find(_CHOOSING_LOCK)):
                        break
                    self.unmark(_CHOOSING_LOCK)
                if other != ahead:
                    ahead, since = other, time.monotonic()
                elif time.monotonic() - since > _PATIENCE_SECONDS:
                    break
                # Back off: a long wait means many waiters, whose polling slows the holder.
                pause = min(0.002 + (time.monotonic() - started) / 4, 1.0)
                time.sleep(SystemRandom().uniform(0, pause))
            yield
        finally:
            self.unmark(_CHOOSING_LOCK)

    def _find(self, name: str, start: int = 0, end: int = RANGE) -> range | None:
        for file, prefix in self._files.items():
            answer = self._ask(file, _F_OFD_GETLK, fcntl.F_WRLCK, name, start, end - start)
            kind, _, first, length, _ = _FLOCK.unpack(answer)
            if kind != fcntl.F_UNLCK:
                first -= _range_start(prefix + name)
                return range(max(first, start), min(first + length, end) if length else end)
        return None

    def _ask(self, file: int, command: int, kind: int, name: str, start: int, length: int) -> bytes:
        start += _range_start(self._files[file] + name)
        try:
            return fcntl.fcntl(file, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0))
        except OSError as error:
            raise self._unusable(error) from error

    def _unusable(self, error: OSError) -> ThreadCtxError:
        remedy = (
            "Raise the limit on open files, with ulimit -n."
            if error.errno == errno.EMFILE
            else f"Set {FOLDER_VARIABLE} to a folder on a local file system that every claimant "
            "can read."
        )
        return ThreadCtxError(
            f"GPUs cannot be claimed through {self._folder!r} ({error.strerror}). {remedy}"
        )


def view() -> contextlib.closing[Ledger]:
    """For reading all claims, this process's included. Creates nothing."""
    return contextlib.closing(Ledger(may_create=False))


def place_of(pid: int) -> int:
    return _namespace_tag() * _PIDS + pid


def _true_tag(uuid: str, place: int) -> str:
    return f"{uuid}@{place} is in namespace {_namespace_tag()}"


@functools.lru_cache(1024)
def _range_start(name: str) -> int:
    digest = hashlib.sha256(os.fsencode(name)).digest()
    return (_RANGES + int.from_bytes(digest[:4], "big") % _RANGES) * RANGE


def _namespace_tag() -> int:
    return os.stat("/proc/self/ns/pid").st_ino % _TAGS


def _create(path: str) -> None:
    """Whatever is missing is made open to other users, despite the umask."""
    missing = [each for each in (Path(path), *Path(path).parents) if not os.path.lexists(each)]
    for each in reversed(missing):
        with contextlib.suppress(FileExistsError):
            each.mkdir()
            created = os.open(each, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                os.fchmod(created, 0o755)
            finally:
                os.close(created)


def _leave_claims_to_the_parent() -> None:
    for ledger in list(_open):
        ledger.close()
    _no_fork.release()


os.register_at_fork(
    before=_no_fork.acquire,
    after_in_parent=_no_fork.release,
    after_in_child=_leave_claims_to_the_parent,
)
