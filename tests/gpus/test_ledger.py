"""The record of claims, with made-up GPUs: it needs no driver."""

import fcntl
import hashlib
import os
import signal
import struct
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from support import in_fork, on_thread

from threadctx import Device, ThreadCtxError
from threadctx._gpus import claiming, holders, ledger, waiting

A, B = (Device(index, "GPU", f"GPU-{index}", "", 1 << 30) for index in range(2))
NOBODY = 65534


@pytest.fixture(autouse=True)
def release_afterwards():
    yield
    for each in list(ledger._open):
        each.close()


def take_alone(gpu):
    return waiting.wait_for([gpu], waiting.Terms(per_gpu=1, timeout=0), bool)


def test_a_gpu_that_is_listed_twice_takes_twice_the_claims():
    taken = [claiming.take([A, A, B], pid) for pid in range(1, 10)]
    assert Counter(claiming.claimed([A, B])) == {A: 6, B: 3}
    next(claim for claim in taken if claim.gpu == B).close()
    assert claiming.take([A, A, B]).gpu == B


def test_a_forked_child_neither_keeps_nor_ends_its_parents_claim(claims_folder):
    claim = take_alone(A)
    assert in_fork(lambda: (claim.is_open, claim.close())) == (False, None)
    os.listdir(claims_folder)  # closing any descriptor would end a lock of the older kind
    assert claiming.claimed([A]) == [A]
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writer, b".")
        signal.pause()
    try:
        os.read(reader, 1)
        claim.close()
        assert claiming.claimed([A]) == []
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        os.close(reader), os.close(writer)


def test_links_and_junk_damage_nothing(claims_folder, tmp_path):
    precious = tmp_path / "precious"
    precious.write_text("kept")
    (claims_folder / A.uuid).symlink_to(precious)
    (claims_folder / "lock").symlink_to(tmp_path / "missing")
    os.mkfifo(claims_folder / B.uuid)
    (claims_folder / "junk").write_bytes(b"\xff" * 99)
    before = {each.name: each.lstat() for each in claims_folder.iterdir()}
    assert [take_alone(gpu).gpu for gpu in (A, B)] == [A, B]
    assert {each.name: each.lstat() for each in claims_folder.iterdir()} == before
    assert (precious.read_text(), os.listdir(tmp_path)) == ("kept", ["precious"])
    for each in claims_folder.iterdir():
        each.unlink()
    with pytest.raises(TimeoutError, match=f"process {os.getpid()}"):
        take_alone(A)


def test_an_unusable_folder(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to(tmp_path / "missing")
    os.mkfifo(tmp_path / "pipe")
    for name in ("file", "file/below", "dangling", "pipe"):
        monkeypatch.setenv("THREADCTX_CLAIMS_DIR", str(tmp_path / name))
        with pytest.raises(ThreadCtxError, match=f"{name}.*Set THREADCTX_CLAIMS_DIR"):
            claiming.take([A])
    assert not (tmp_path / "missing").exists()


def test_other_users_see_a_claim_through_a_folder_that_it_created(monkeypatch):
    def as_another_user():
        if os.geteuid() == 0:
            os.setuid(NOBODY)
        return claiming.take([A, B]).gpu, take_alone(B).gpu

    with tempfile.TemporaryDirectory() as parent:
        os.chmod(parent, 0o755)
        folder = Path(parent, "new", "claims")
        monkeypatch.setenv("THREADCTX_CLAIMS_DIR", str(folder))
        assert (claiming.claimed([A]), os.listdir(parent)) == ([], [])
        umask = os.umask(0o077)
        try:
            claiming.take([A])
        finally:
            os.umask(umask)
        assert {each.stat().st_mode & 0o777 for each in (folder, folder.parent)} == {0o755}
        refusal = in_fork(as_another_user)
        assert isinstance(refusal, TimeoutError)
        assert f"({B.uuid}) is held by" in str(refusal)


def test_containers_may_have_processes_with_one_number(monkeypatch):
    claiming.take([A], 1)
    claiming.take([A], 1)
    another_tag = ledger._namespace_tag() ^ 64
    monkeypatch.setattr(ledger, "_namespace_tag", lambda: another_tag)
    with ledger.view() as claims:
        seen = list(map(holders.describe, holders.on(claims, A.uuid)))
    assert seen == ["process 1 in another container"] * 2


def test_a_claimant_that_stops_in_its_turn_is_passed_over_and_keeps_the_cap(monkeypatch):
    monkeypatch.setattr(ledger, "_PATIENCE_SECONDS", 0.05)

    def stall_after_choosing(own, *args, **options):
        monkeypatch.setattr(ledger.Ledger, "hold", hold)
        assert on_thread(take_alone, A).gpu == A
        return hold(own, *args, **options)

    hold = ledger.Ledger.hold
    monkeypatch.setattr(ledger.Ledger, "hold", stall_after_choosing)
    with pytest.raises(TimeoutError):
        take_alone(A)
    assert claiming.claimed([A]) == [A]


def test_a_strangers_locks_on_the_folder_hang_nobody(claims_folder, monkeypatch):
    monkeypatch.setattr(ledger, "_PATIENCE_SECONDS", 0.05)
    folder = os.open(claims_folder, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        take_alone(A)
        fcntl.fcntl(folder, 37, struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
        with pytest.raises(TimeoutError):
            take_alone(B)
        assert claiming.take([B]).gpu == B
    finally:
        os.close(folder)


def test_a_claim_outlives_its_folder(claims_folder):
    take_alone(A)
    with pytest.raises(BlockingIOError):  # how systemd's cleaner asks
        cleaner = os.open(claims_folder, os.O_RDONLY)
        try:
            fcntl.flock(cleaner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        finally:
            os.close(cleaner)
    claims_folder.rmdir()
    assert claiming.claimed([A, B]) == [A]
    with pytest.raises(TimeoutError):
        take_alone(A)


def test_claims_are_where_release_0_2_keeps_them(claims_folder):
    def offset(gpu):
        digest = int.from_bytes(hashlib.sha256(gpu.uuid.encode()).digest()[:4], "big")
        return (2**28 + digest % 2**28) * 2**34

    def ask(command, kind, start, length):
        request = struct.pack("hhqqi4x", kind, os.SEEK_SET, start, length, 0)
        return struct.unpack("hhqqi4x", fcntl.fcntl(folder, command, request))[0]

    folder = os.open(claims_folder, os.O_RDONLY)
    try:
        ask(37, fcntl.F_RDLCK, offset(A) + 1234, 1)
        assert claiming.take([A, B]).gpu == B
        assert ask(36, fcntl.F_WRLCK, offset(B), 2**34) == fcntl.F_RDLCK
    finally:
        os.close(folder)
